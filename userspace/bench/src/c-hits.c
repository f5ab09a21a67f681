/*
 * Times a get, the reading of its registration and a put, through libummunotify.so, among 1,000 entries.
 * It prints nanoseconds, which are instructions when the guest's clock counts those: for a thread-safe
 * cache, a cache for one thread, and UCP's inline path.
 *
 * usage: c-hits counted|native pages|mixed|apart|large
 *
 * Natively each lookup depends on the last, so that the CPU cannot overlap them. There is no device
 * then, so the caches are of attachments, whose hit is the same code.
 */
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <ummunotify.h>

#include "ucp.h"

#define COUNT 1000
#define PAGE ((size_t)4096)
#define MUST(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), exit(1)))

typedef void lap_t(void *cache, const size_t *starts, size_t count, size_t length);

static int pin(void *context, void *address, size_t length, uint32_t access, void **registration)
{
	(void)context, (void)length, (void)access;
	*registration = address;
	return 0;
}

static void unpin(void *context, void *registration)
{
	(void)context, (void)registration;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

static inline size_t use(void *cache, size_t start, size_t length)
{
	ummunotify_handle *out, *handle;
	size_t key;

	MUST(!ummunotify_cache_get(cache, (void *)start, length, UMMUNOTIFY_ACCESS_READ, &out));
	handle = out;
	key = (size_t)ummunotify_handle_region(handle);
	TRANSFER(key);
	ummunotify_handle_put(handle);
	return key;
}

LAPS(our)

static int by_size(const void *one, const void *other)
{
	return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

/* Maps the next buffer of a layout, and returns its size. Nothing ever touches it. */
static size_t place(const char *layout, size_t *start)
{
	static size_t next = (size_t)1 << 37;
	size_t size = PAGE << (!strcmp(layout, "mixed") ? rand() % 12 : !strcmp(layout, "large") ? 16 : 0);
	size_t step = !strcmp(layout, "apart") ? (size_t)1 << 37 : size + PAGE;

	while (mmap((void *)next, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED)
		MUST((next += step) < (size_t)1 << 47);
	*start = next;
	next += step;
	return size;
}

int main(int argc, char **argv)
{
	const ummunotify_backend backend = { pin, unpin, NULL, true };
	bool is_native = argc == 3 && !strcmp(argv[1], "native");
	size_t count = is_native ? 1000 * COUNT : COUNT, *keys = calloc(count, sizeof(*keys));
	lap_t *ours = is_native ? our_chain : our_hits, *laps[] = { ours, ours, is_native ? peer_ucp_chain : peer_ucp_hits };
	ummunotify_cache *shared, *local;
	size_t starts[COUNT], sizes[COUNT];
	double took[3][11];
	void *caches[3];

	MUST(argc == 3 && keys);
	for (int kind = 0; kind < 2; kind++) {
		ummunotify_cache_options options = { .policy = UMMUNOTIFY_POLICY_REQUIRED, .max_bytes = SIZE_MAX,
						     .alignment = PAGE, .flags = kind * UMMUNOTIFY_CACHE_ONE_THREAD };
		ummunotify_cache **out = kind ? &local : &shared;

		MUST(!(is_native ? ummunotify_cache_create_attachments(&backend, (size_t)1 << 47, &options, out) :
				   ummunotify_cache_create(&backend, &options, out)));
		caches[kind] = *out;
	}
	caches[2] = peer_ucp_create();
	for (int index = 0; index < COUNT; index++) {
		sizes[index] = place(argv[2], &starts[index]);
		our_hits(shared, &starts[index], 1, sizes[index]);
		our_hits(local, &starts[index], 1, sizes[index]);
		peer_ucp_add(caches[2], starts[index], starts[index] + sizes[index]);
	}
	for (size_t key = 0; key < count; key++) {
		int index = rand() % COUNT;

		keys[key] = starts[index] + rand() % (sizes[index] - 64);
	}
	for (int round = 0; round < 11; round++) {
		for (int kind = 0; kind < 3; kind++) {
			double began = now();

			laps[kind](caches[kind], keys, count, 64);
			took[kind][round] = (now() - began) / count;
		}
	}
	for (int kind = 0; kind < 3; kind++) {
		ummunotify_stats stats;

		MUST(kind == 2 || (!ummunotify_cache_stats(caches[kind], &stats) && stats.misses == COUNT));
		qsort(took[kind], 11, sizeof(double), by_size);
		printf("%f\n", took[kind][5]);
	}
	return 0;
}
