/*
 * patterns STACK PATTERN SCALE: times one pattern of use of an unmodified library, for
 * preload_costs.rs to run with and without the launcher. It prints nanoseconds, which are
 * instructions when the guest's clock counts those.
 */
#include "stacks.h"
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define LENGTH (64 << 10)
#define ENTRIES 700
/* The work in the page tables of UCX and of the kernel depends on the address, so that is fixed. */
#define PLACE(number) ((char *)0x200000000000 + ((size_t)(number) << 32))

static const struct stack *stack;
static void *cache;
static size_t scale;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

/*
 * The least that `timed` takes in some rounds, less the clock's own cost. That leaves out the first
 * miss and the timer's interrupts.
 */
#define LEAST(rounds, untimed, timed)                                    \
	({                                                               \
		double least = 1e18;                                     \
									 \
		for (int round = 0; round < (rounds); round++) {         \
			untimed;                                         \
			double before = now(), began = now(), took;      \
			timed;                                           \
			took = now() - began - (began - before);         \
			least = took < least && took > 0 ? took : least; \
		}                                                        \
		least;                                                   \
	})

static char *map(void *address, size_t length)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE | (address ? MAP_FIXED_NOREPLACE : 0);
	char *start = mmap(address, length, PROT_READ | PROT_WRITE, flags, -1, 0);

	MUST(start != MAP_FAILED);
	return start;
}

/* Caches buffers of one page, with a page between each two. */
static char *cache_many(void *in, size_t count)
{
	char *all = map(PLACE(2), count * 8192);

	for (size_t at = 0; at < count; at++)
		stack->use(in, all + at * 8192, 4096);
	return all;
}

static double hit(void)
{
	static char *buffer;

	buffer = buffer ?: map(PLACE(0), LENGTH);
	return LEAST(30, , for (int i = 0; i < 100; i++) stack->use(cache, buffer, LENGTH)) / 100;
}

static double hit_among_many(void)
{
	size_t count = ENTRIES * scale;
	char *all = cache_many(cache, count);

	return LEAST(5, , for (size_t i = 0; i < 100; i++) stack->use(cache, all + i * 383 % count * 8192, 4096)) / 100;
}

static double hit_beside_an_idle_cache(void)
{
	size_t count = 100 * scale;

	munmap(cache_many(stack->open(), count), count * 8192);
	return hit();
}

static double miss(void)
{
	size_t length = LENGTH * scale;
	char *all = map(PLACE(1), 60 * length);

	return LEAST(30, , stack->use(cache, all + 2 * round * length, length));
}

/* A second mapping keeps the kernel's page table, and does not touch the buffer. */
static double again(void)
{
	size_t length = LENGTH * scale;
	char *buffer = map(PLACE(1), length);

	map(buffer + (1 << 20), 4096);
	return LEAST(30, , (munmap(buffer, length), stack->use(cache, map(buffer, length), length)));
}

/*
 * The two buffers are one mapping, as malloc's are. Freeing one cuts that in the middle of an aligned
 * 2 MiB, all of which the kernel reports.
 */
static double neighbour(void)
{
	size_t length = (40 << 20) * scale, huge = 2 << 20;
	char *buffer = PLACE(1) + huge + huge / 2, *other = buffer - huge;

	stack->use(cache, map(buffer, length), length);
	return LEAST(10, map(other, huge), (munmap(other, huge), stack->use(cache, buffer, length)));
}

static double unmap_many(void)
{
	size_t count = ENTRIES * scale;
	char *buffer = map(PLACE(1), LENGTH), *all;

	stack->use(cache, buffer, LENGTH);
	return LEAST(2, all = cache_many(cache, count), (munmap(all, count * 8192), stack->use(cache, buffer, LENGTH)));
}

static double after_fork(void)
{
	size_t length = LENGTH * scale;
	char *buffer = map(NULL, length);

	/* The first use pays for the pages that the fork has write-protected, with or without us. */
	return LEAST(10, (stack->use(cache, buffer, length), fork() ? wait(NULL) : (_exit(0), 0), hit(), now()),
		     stack->use(cache, buffer, length));
}

static double child(void)
{
	extern char **environ;
	char *argv[] = { getenv("CHILD") ?: "/bin/true", NULL };
	pid_t pid;

	if (getenv("CHILD_PRELOAD"))
		setenv("LD_PRELOAD", getenv("CHILD_PRELOAD"), 1);
	return LEAST(10, , (posix_spawn(&pid, argv[0], NULL, NULL, argv, environ), wait(NULL)));
}

static const struct {
	const char *name;
	double (*time)(void);
} PATTERNS[] = {
	{ "hit", hit },
	{ "many", hit_among_many },
	{ "idle", hit_beside_an_idle_cache },
	{ "miss", miss },
	{ "again", again },
	{ "neighbour", neighbour },
	{ "unmap", unmap_many },
	{ "fork", after_fork },
	{ "child", child },
};

int main(int argc, char **argv)
{
	MUST(argc == 4 && (scale = atoi(argv[3])));
	for (size_t at = 0; at < sizeof(STACKS) / sizeof(*STACKS); at++)
		if (!strcmp(argv[1], STACKS[at].name))
			MUST((cache = (stack = &STACKS[at])->open()));
	for (size_t at = 0; at < sizeof(PATTERNS) / sizeof(*PATTERNS); at++)
		if (!strcmp(argv[2], PATTERNS[at].name))
			printf("%.0f\n", PATTERNS[at].time());
	return 0;
}
