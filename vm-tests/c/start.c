/*
 * start WAY PROGRAM [ARGUMENT]: a wrapper that spoils the environment, and then starts PROGRAM in one
 * of libc's ways. The way "raw" passes libc by, and loses only LD_PRELOAD.
 */
#include "check.h"
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

#define WAY(name) if (!strcmp(argv[1], name))

int main(int argc, char **argv)
{
	char **words = argv + 2, *path = words[0], *name = basename(path), *empty[] = { NULL };
	int status = 1;
	pid_t child;

	CHECK(argc > 2);
	WAY("raw") {
		unsetenv("LD_PRELOAD");
		syscall(SYS_execve, path, words, environ);
	}
	CHECK(!clearenv() && !setenv("PATH", strndup(path, name - path), 1));
	WAY("execv") execv(path, words);
	WAY("execvp") execvp(name, words);
	WAY("execve") execve(path, words, empty);
	WAY("execvpe") execvpe(name, words, empty);
	WAY("execl") execl(path, name, words[1], NULL);
	WAY("execlp") execlp(name, name, words[1], NULL);
	WAY("execle") execle(path, name, words[1], NULL, empty);
	WAY("fexecve") fexecve(open(path, O_RDONLY), words, empty);
	WAY("execveat") execveat(open(getenv("PATH"), O_PATH), name, words, empty, 0);
	WAY("posix_spawn") CHECK(!posix_spawn(&child, path, NULL, NULL, words, empty));
	WAY("posix_spawnp") CHECK(!posix_spawnp(&child, name, NULL, NULL, words, empty));
	WAY("vfork") if (vfork() == 0) _exit(execve(path, words, empty));
	WAY("system") return system(name) != 0;
	WAY("popen") return pclose(popen(name, "w")) != 0;
	CHECK(wait(&status) > 0);
	return status != 0;
}
