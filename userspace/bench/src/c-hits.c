/*
 * Times a get, a region and a put through libummunotify.so, among 1,000 entries. It prints
 * nanoseconds, which are instructions when the guest's clock counts those.
 *
 * usage: c-hits FLAGS IS_MIXED
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <ummunotify.h>

#define COUNT 1000
#define PAGE 4096
#define MUST(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), exit(1)))

static int pin(void *context, void *address, size_t length, uint32_t access, void **region)
{
	(void)context, (void)length, (void)access;
	*region = address;
	return 0;
}

static void unpin(void *context, void *region)
{
	(void)context, (void)region;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

__attribute__((noipa)) static void lap(ummunotify_cache *cache, char **keys, size_t count, size_t length)
{
	for (char **key = keys; key < keys + count; key++) {
		ummunotify_handle *out, *handle;

		MUST(!ummunotify_cache_get(cache, *key, length, UMMUNOTIFY_ACCESS_READ, &out));
		handle = out;
		/* The transfer would be here. */
		__asm__ volatile("" : : "r"(ummunotify_handle_region(handle)) : "memory");
		ummunotify_handle_put(handle);
	}
}

int main(int argc, char **argv)
{
	const ummunotify_backend backend = { pin, unpin, NULL, true };
	ummunotify_cache_options options = { .policy = UMMUNOTIFY_POLICY_REQUIRED, .max_bytes = SIZE_MAX };
	char *next = mmap(NULL, 4ul << 30, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *keys[COUNT];
	ummunotify_cache *cache;
	ummunotify_stats stats;
	double least = 1e18;
	bool is_mixed;

	MUST(argc == 3 && next != MAP_FAILED);
	options.flags = atoi(argv[1]);
	is_mixed = atoi(argv[2]);
	MUST(!ummunotify_cache_create(&backend, &options, &cache));
	for (int index = 0; index < COUNT; index++) {
		size_t size = (size_t)PAGE << (is_mixed ? rand() % 12 : 0);

		lap(cache, &next, 1, size);
		keys[index] = next + (is_mixed ? rand() % (size - 64) : 0);
		next += size + PAGE;
	}
	for (int batch = 0; batch < 30; batch++) {
		double began = now(), took;

		lap(cache, keys, COUNT, is_mixed ? 64 : PAGE);
		took = (now() - began) / COUNT;
		least = took < least ? took : least;
	}
	MUST(!ummunotify_cache_stats(cache, &stats) && stats.misses == COUNT);
	printf("%.0f\n", least);
	return 0;
}
