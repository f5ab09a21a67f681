/* ordinary SCENE [ARGUMENT]: what programs do around exec and exit. What it prints must not depend on us. */
#include "check.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define SCENE(name) if (!strcmp(argv[1], name))

/* With this, the preload has to put itself back. */
static char *emptied[] = { NULL }, **environment = emptied;
static char *words[] = { "/bin/true", NULL };

typeof(posix_spawn) old_posix_spawn;
__asm__(".symver old_posix_spawn, posix_spawn@GLIBC_2.2.5");

static int spawn_with(typeof(posix_spawn) *spawn)
{
	int status, error;
	pid_t child;

	if ((error = spawn(&child, words[0], NULL, NULL, words, environment)))
		return -error;
	return waitpid(child, &status, 0) == child ? status : -1;
}

static void *spawn_once(void *unused)
{
	printf("status %d\n", spawn_with(posix_spawn));
	return unused;
}

static void *spawn_while_cancelled(void *has_returned)
{
	pid_t child;

	pthread_cancel(pthread_self());
	*(int *)has_returned = !posix_spawn(&child, words[0], NULL, NULL, words, environment);
	return system("exit 0") ? NULL : has_returned;
}

static void *spawn_for_ever(void *unused)
{
	while (spawn_with(posix_spawn) == 0)
		;
	return unused;
}

static void exec_at_once(int signal)
{
	_exit(execve(words[0], words, environment) + signal);
}

static int exec_from_a_handler(size_t room)
{
	char *guarded = mmap(NULL, 2 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int status;

	if (!fork()) {
		prctl(PR_SET_DUMPABLE, 0);
		sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = exec_at_once, .sa_flags = SA_ONSTACK }, NULL);
		if (!sigaltstack(&(stack_t){ map_at(guarded + (1 << 20), room), 0, room }, NULL))
			raise(SIGUSR1);
		_exit(1);
	}
	wait(&status);
	return status;
}

static int is_locked_for_others(void)
{
	struct flock lock = { .l_type = F_WRLCK };
	int status;

	if (!fork())
		_exit(!fcntl(open(words[0], O_RDONLY), F_GETLK, &lock) && lock.l_type != F_UNLCK);
	wait(&status);
	return WEXITSTATUS(status);
}

static void allow_only_writing_and_exiting(void)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 5, steps }));
}

int main(int argc, char **argv)
{
	pthread_attr_t small;
	pthread_t thread;
	void *result;

	alarm(200);
	setbuf(stdout, NULL);
	words[0] = argc > 2 ? argv[2] : words[0];
	SCENE("cancel") {
		int has_returned = 0;

		CHECK(!pthread_create(&thread, NULL, spawn_while_cancelled, &has_returned) && !pthread_join(thread, &result));
		printf("returned %d, cancelled %d\n", has_returned, result == PTHREAD_CANCELED);
		for (int round = 0; round < 60; round++) {
			CHECK(!pthread_create(&thread, NULL, spawn_for_ever, NULL) && !usleep(round * 100));
			CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL));
		}
	}
	SCENE("handler") {
		size_t room = 2048;

		while (exec_from_a_handler(room))
			room += 256;
		printf("%zu\n", room);
	}
	SCENE("variables") {
		environment = calloc(8001, sizeof(char *));
		for (int at = 0; at < 8000; at++)
			CHECK(asprintf(environment + at, "V%d=1", at) > 0);
		CHECK(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 32 << 10));
		CHECK(!pthread_create(&thread, &small, spawn_once, NULL) && !pthread_join(thread, NULL));
	}
	SCENE("lock") {
		CHECK(!fcntl(open(words[0], O_RDONLY), F_SETLK, &(struct flock){ .l_type = F_RDLCK }));
		spawn_once(NULL);
		printf("locked %d\n", is_locked_for_others());
	}
	SCENE("seccomp") allow_only_writing_and_exiting();
	SCENE("dlerror") {
		CHECK(!dlopen("/no/such.so", RTLD_NOW) && !system("exit 0") && !spawn_with(posix_spawn));
		puts(dlerror() ?: "no error");
	}
	SCENE("chroot") printf("status %d\n", chroot(words[0]) || chdir("/") || system("echo inside"));
	SCENE("execv") execv(words[0], words);
	SCENE("versions") printf("%d %d\n", spawn_with(posix_spawn), spawn_with(old_posix_spawn));
	SCENE("name") printf("%d\n", dlsym(RTLD_DEFAULT, words[0]) != NULL);
	SCENE("default") puts(setenv(words[0], "0", 0) ? "" : getenv(words[0]));
	puts("done");
	return 0;
}
