/*
 * pins SCENE: a hand-written transport sends a page of one registration to itself, after SCENE has
 * happened to that. WAY, in the environment, says how it reaches libibverbs and in what company.
 */
#include "buffer.h"
#include "loopback.h"
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>
#include <ummunotify.h>
#ifdef STATIC_FABRIC
#include <rdma/fabric.h>
#endif

#define SCENE(name) if (!strcmp(argv[1], name))
#define WAY(name) if (getenv("WAY") && !strcmp(getenv("WAY"), name))
#define HUGE (2 << 20)
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

static typeof(ibv_reg_mr_iova2) *found_register;
static typeof(ibv_dereg_mr) *found_deregister;
static struct ibv_pd *domain;
static struct ibv_mr *inbox;

static struct ibv_mr *pin_as(void *start, size_t length, uint64_t iova, int access)
{
	struct ibv_mr *mr = found_register ? found_register(domain, start, length, iova, access) :
					     ibv_reg_mr_iova2(domain, start, length, iova, access);

	CHECK(mr);
	return mr;
}

static struct ibv_mr *pin(void *start, size_t length)
{
	return pin_as(start, length, (uintptr_t)start, IBV_ACCESS_LOCAL_WRITE);
}

static void release(struct ibv_mr *mr)
{
	CHECK(!(found_deregister ? found_deregister(mr) : ibv_dereg_mr(mr)));
}

static bool is_fresh(struct ibv_mr *mr, char *word)
{
	return arrives(inbox, mr, (uintptr_t)word, word);
}

static void migrate(pid_t process, int round)
{
	unsigned long from = 1 << round % 2, to = from ^ 3;

	CHECK(syscall(SYS_migrate_pages, process, 3, &from, &to) >= 0);
}

/* Posts over each page in turn, while another process tries to move them all. */
static bool is_fresh_while_migrated(struct ibv_mr *mr, char *start)
{
	pid_t us = getpid(), child = fork();
	bool is_right = true;
	int status;

	if (!child) {
		migrate(us, 0);
		migrate(us, 1);
		_exit(0);
	}
	for (size_t at = 0; !waitpid(child, &status, WNOHANG); at += PAGE)
		is_right &= is_fresh(mr, start + at % LENGTH);
	CHECK(status == 0);
	return is_right;
}

static char *stormy[2];
static volatile bool is_over;

/* None of these can replace a pinned page. */
static void *make_a_storm(void *unused)
{
	unsigned int seed = getenv("SEED") ? atoi(getenv("SEED")) : 1;

	for (int round = 0; round < 300; round++) {
		char *start = stormy[rand_r(&seed) % 2], *page = start + rand_r(&seed) % (HUGE / PAGE) * PAGE;
		int node = round % 2, status;

		switch (rand_r(&seed) % 6) {
		case 0:
			syscall(SYS_move_pages, 0, 1, &page, &node, &status, 0);
			break;
		case 1:
			madvise(start, HUGE, MADV_PAGEOUT);
			break;
		case 2:
			madvise(start, HUGE, MADV_COLLAPSE);
			break;
		case 3:
			CHECK(!mprotect(page, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
			CHECK(!mprotect(page, PAGE, PROT_READ | PROT_WRITE));
			break;
		case 4:
			CHECK(!madvise(stormy[1], HUGE, MADV_DONTNEED));
			break;
		default:
			if (round % 4 == 0 && (fork() ? wait(NULL) < 0 : (_exit(0), 0)))
				abort();
		}
	}
	is_over = true;
	return unused;
}

static bool is_fresh_in_a_storm(void)
{
	struct ibv_mr *mrs[2];
	bool is_right = true;
	pthread_t thread;

	stormy[0] = (char *)((uintptr_t)map_at(NULL, 2 * HUGE) / HUGE * HUGE + HUGE);
	stormy[1] = mmap(NULL, HUGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (int at = 0; at < 2; at++)
		mrs[at] = pin_as(stormy[at], HUGE, (uintptr_t)stormy[at], IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
	CHECK(!pthread_create(&thread, NULL, make_a_storm, NULL));
	for (size_t at = 0; !is_over; at++)
		is_right &= is_fresh(mrs[at % 2], stormy[at % 2] + at * 7 * PAGE % HUGE);
	CHECK(!pthread_join(thread, NULL));
	return is_right;
}

static pthread_barrier_t together;

static void *pin_at_once(void *start)
{
	pthread_barrier_wait(&together);
	return pin(start, LENGTH);
}

/* Four threads make the process's first registrations. Returns that of `start`, which is the one at `place`. */
static struct ibv_mr *pin_first(char *start, int place)
{
	pthread_t threads[4];
	void *mrs[4];

	pthread_barrier_init(&together, NULL, 4);
	for (int at = 0; at < 4; at++)
		CHECK(!pthread_create(threads + at, NULL, pin_at_once, at == place ? start : map_at(NULL, LENGTH)));
	for (int at = 0; at < 4; at++)
		CHECK(!pthread_join(threads[at], mrs + at));
	return mrs[place];
}

static void *make_domains(void *context)
{
	char *start = map_at(NULL, PAGE);

	while (!is_over) {
		struct ibv_pd *brief = ibv_alloc_pd(context);

		/* This has the preload walk the loader's list, whose lock a child must not inherit. */
		CHECK(!getenv("PSM3_MR_CACHE_MODE"));
		CHECK(!ibv_dereg_mr(ibv_reg_mr(brief, start, PAGE, 0)) && !ibv_dealloc_pd(brief));
	}
	return NULL;
}

/* Forks children that register memory, while other threads are doing the same. */
static bool do_children_finish(void)
{
	pthread_t threads[2];
	int status = 0;

	for (int at = 0; at < 2; at++)
		CHECK(!pthread_create(threads + at, NULL, make_domains, domain->context));
	for (int round = 0; round < 20 && status == 0; round++) {
		if (!fork()) {
			alarm(30);
			domain = connect_to_itself();
			_exit(!pin(map_at(NULL, PAGE), PAGE));
		}
		CHECK(wait(&status) > 0);
	}
	is_over = true;
	for (int at = 0; at < 2; at++)
		CHECK(!pthread_join(threads[at], NULL));
	return status == 0;
}

static void take_the_way(void)
{
	void *library = dlopen("libibverbs.so.1", RTLD_LAZY);
	int status;

#ifdef STATIC_FABRIC
	fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, NULL, &(struct fi_info *){ NULL });
#endif
	WAY("dlvsym") {
		found_register = dlvsym(library, "ibv_reg_mr_iova2", "IBVERBS_1.8");
		found_deregister = dlvsym(library, "ibv_dereg_mr", "IBVERBS_1.1");
	}
	WAY("cache") {
		ummunotify_cache *cache;
		ummunotify_handle *handle;
		struct buffer buffer = new_buffer(TRUNCATE);

		CHECK(!ummunotify_cache_create_verbs(connect_to_itself(), 0, NULL, &cache));
		CHECK(!ummunotify_cache_get_buffer(cache, buffer.start, PAGE, UMMUNOTIFY_ACCESS_READ, &handle));
		if (getenv("TRUNCATE_AN_IDLE_ENTRY")) {
			ummunotify_handle_put(handle);
			apply(TRUNCATE, buffer);
		}
	}
	WAY("child") {
		domain = connect_to_itself();
		pin(map_at(NULL, PAGE), PAGE);
		if (fork())
			_exit(wait(&status) < 0 || !WIFEXITED(status) ? 1 : WEXITSTATUS(status));
	}
}

int main(int argc, char **argv)
{
	struct buffer private = new_buffer(MREMAP), shared = new_buffer(PUNCH);
	struct ibv_mr *mr = NULL;
	bool is_right = true;
	char command[99];

	CHECK(argc > 1);
	alarm(200);
	take_the_way();
	domain = connect_to_itself();
	SCENE("first") mr = pin_first(private.start, atoi(argv[2]));
	inbox = pin(map_at(NULL, PAGE), PAGE);

	SCENE("racing") is_right = is_fresh(pin_first(private.start, 0), private.start);
	SCENE("healthy") is_right = is_fresh(pin(private.start, LENGTH), private.start);
	SCENE("migrated") is_right = is_fresh_while_migrated(pin(private.start, LENGTH), private.start);
	SCENE("storm") is_right = is_fresh_in_a_storm();
	if (!strncmp(argv[1], "released", 8)) {
		struct buffer buffer = argv[1][8] ? shared : private;

		for (int round = 0; round < 3; round++) {
			is_right &= is_fresh(mr = pin(buffer.start, LENGTH), buffer.start);
			release(mr);
			apply(argv[1][8] ? TRUNCATE : MUNMAP, buffer);
		}
	}
	SCENE("stale") {
		/* Two frees before the next post leave no hint of which pages have gone. */
		mr = pin(private.start, LENGTH);
		CHECK(!madvise(private.start + PAGE, PAGE, MADV_DONTNEED));
		CHECK(!madvise(private.start + 3 * PAGE, PAGE, MADV_DONTNEED));
		puts(is_fresh(mr, private.start + 2 * PAGE) ? "the rest is intact" : "the rest is WRONG");
		fflush(stdout);
		is_right = is_fresh(mr, private.start + 3 * PAGE);
	}
	SCENE("refused") {
		mr = pin(private.start, LENGTH);
		CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, private.start, 0, 0));
	}
	if (!strcmp(argv[1], "first") || !strcmp(argv[1], "refused")) {
		apply(MUNMAP, private);
		is_right = is_fresh(mr, private.start);
	}
	/* The next three use the pinned pages through other addresses. */
	if (!strcmp(argv[1], "alias") || !strcmp(argv[1], "zero-based-alias")) {
		char *alias = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED, shared.file, 0);
		uint64_t iova = *argv[1] == 'a' ? (uintptr_t)shared.start : 0;

		mr = pin_as(shared.start, LENGTH, iova, IBV_ACCESS_LOCAL_WRITE);
		CHECK(!munmap(shared.start, LENGTH));
		is_right = arrives(inbox, mr, iova, alias);
	}
	SCENE("grown") {
		mr = pin_as(private.start, LENGTH, 0, IBV_ACCESS_LOCAL_WRITE);
		char *grown = mremap(private.start, LENGTH, 16 * LENGTH, MREMAP_MAYMOVE);

		*map_at(private.start, LENGTH) = 1;
		is_right = arrives(inbox, mr, 0, grown);
	}
	SCENE("exposed") {
		mr = pin_as(shared.start, LENGTH, (uintptr_t)shared.start, IBV_ACCESS_REMOTE_READ);
		apply(TRUNCATE, shared);
		sleep(atoi(argv[2]));
	}
	SCENE("outlived") {
		pin_as(private.start, LENGTH, (uintptr_t)private.start, IBV_ACCESS_REMOTE_READ);
		apply(MUNMAP, private);
		*private.start = 1;
	}
	SCENE("huge") {
		/* The file keeps these pages, so dropping their page-table entry changes nothing. */
		char *start = mmap(NULL, HUGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);

		mr = pin(start, HUGE);
		CHECK(!madvise(start, HUGE, MADV_DONTNEED) || errno == EINVAL);
		is_right = is_fresh(mr, start);
	}
	SCENE("vast") {
		/* It needs libshort.so. */
		size_t length = 5ul << 30;
		char *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
		char *last = start + length - PAGE;

		*start = *last = 1;
		mr = pin(start, length);
		/* The old page stays in use, as it would under a real pin. */
		CHECK(mremap(last, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, private.start) == private.start);
		is_right = is_fresh(mr, map_at(last, PAGE));
	}
	SCENE("limited") {
		for (int round = 0; round < 48; round++)
			release(pin(map_at(NULL, LENGTH), LENGTH));
		sprintf(command, "grep VmPin /proc/%d/status", getpid());
		CHECK(!system(command));
	}
	SCENE("forks") is_right = do_children_finish();
	SCENE("duplicates") {
		struct ibv_mr *mrs[64];

		for (int at = 0; at < 64; at++)
			is_right &= is_fresh(mrs[at] = pin(private.start, LENGTH), private.start);
		for (int at = 0; at < 64; at++)
			release(mrs[at]);
		sprintf(command, "grep VmPin /proc/%d/status", getpid());
		CHECK(!system(command));
	}
	SCENE("many") {
		for (int round = 0; round < 200; round++)
			release(pin(private.start, LENGTH));
		/* The reaper opens a file now and then, which may be closed again before it is read. */
		sprintf(command, "cat /proc/%d/fdinfo/* 2>/dev/null | grep ^ummunotify-regions", getpid());
		CHECK(!system(command));
	}
	puts(is_right ? "right" : "WRONG");
	return 0;
}
