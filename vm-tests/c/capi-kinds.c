/* The C library's other kinds of cache and of get, and its manners in a thread that is cancelled. */
#include "check.h"
#include <infiniband/verbs.h>
#include <pthread.h>
#include <string.h>
#include <ummunotify.h>

#define READ UMMUNOTIFY_ACCESS_READ
#define MIB ((size_t)1 << 20)

static int live;

/* Both callbacks are cancellation points, as libibverbs's calls are. */
static int pin(void *context, void *address, size_t length, uint32_t access, void **region)
{
	(void)context, (void)length, (void)access;
	pthread_testcancel();
	*region = address;
	live++;
	return 0;
}

static void unpin(void *context, void *region)
{
	(void)context, (void)region;
	pthread_testcancel();
	live--;
}

static const ummunotify_backend backend = { pin, unpin, NULL, false };

/* Gets a range and puts it, and returns the registered length. */
static size_t length_for(ummunotify_cache *cache, const void *address, size_t length)
{
	ummunotify_handle *handle;
	void *start;

	CHECK(!ummunotify_cache_get_buffer(cache, address, length, READ, &handle));
	CHECK(!ummunotify_handle_range(handle, &start, &length));
	CHECK(ummunotify_handle_region(handle) == start && (ummunotify_handle_region)(handle) == start);
	ummunotify_handle_put(handle);
	return length;
}

static void test_a_cache(uint32_t flags)
{
	ummunotify_cache_options options = { .flags = flags };
	char *buffer = map_at(NULL, 32 * PAGE);
	ummunotify_handle *held, *own;
	ummunotify_cache *cache;
	ummunotify_stats stats;

	CHECK(!ummunotify_cache_create_limited(&backend, 20 * PAGE, &options, &cache));
	CHECK(length_for(cache, buffer, 16 * PAGE) == 16 * PAGE);
	CHECK(length_for(cache, buffer + 4 * PAGE, 16 * PAGE) == (flags & UMMUNOTIFY_CACHE_NO_MERGING ? 16 : 20) * PAGE);
	CHECK(length_for(cache, buffer + 8 * PAGE, 16 * PAGE) == 16 * PAGE);
	CHECK(ummunotify_cache_get(cache, buffer, 21 * PAGE, READ, &held) == -E2BIG);
	CHECK(ummunotify_cache_get(cache, buffer, 1, READ | 256, &held) == -EINVAL);
	CHECK(length_for(cache, NULL, 0) == PAGE && !ummunotify_cache_flush(cache) && live == 0);

	CHECK(!ummunotify_cache_get(cache, buffer, 1, READ, &held) && length_for(cache, buffer, 1));
	CHECK(!ummunotify_cache_get_uncached(cache, buffer, 1, READ, &own) && live == 2);
	ummunotify_handle_put(own);
	replace_raw(buffer, PAGE);
	CHECK(length_for(cache, buffer, 1) && !ummunotify_cache_stats(cache, &stats));
	CHECK(stats.hits == 1 && stats.unmapped == 1 && live == 2);
	ummunotify_cache_destroy(cache);
	CHECK(!ummunotify_handle_retain(held));
	(ummunotify_handle_put)(held);
	CHECK(live == 1);
	ummunotify_handle_put(held);
	CHECK(live == 0);
}

static void test_attachments(void)
{
	ummunotify_cache *cache;

	CHECK(!ummunotify_cache_create_attachments(&backend, 9 * MIB, NULL, &cache));
	CHECK(!ummunotify_cache_mode(cache) && length_for(cache, (void *)5, 1) == 8 * MIB);
	CHECK(length_for(cache, (void *)(8 * MIB), 1) == MIB && live == 2);
	ummunotify_cache_destroy(cache);
}

static void test_verbs(void)
{
	struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
	char *buffer = map_at(NULL, PAGE);
	ummunotify_handle *handle;
	ummunotify_cache *cache;
	struct ibv_mr *mr;

	CHECK(ummunotify_cache_create_verbs(NULL, 0, NULL, &cache) == -EINVAL);
	CHECK(ummunotify_cache_create_verbs(pd, IBV_ACCESS_REMOTE_WRITE, NULL, &cache) == -EINVAL);
	CHECK(!ummunotify_cache_create_verbs(pd, IBV_ACCESS_RELAXED_ORDERING, NULL, &cache));
	CHECK(!mprotect(buffer, PAGE, PROT_READ));
	CHECK(ummunotify_cache_get(cache, buffer, 1, UMMUNOTIFY_ACCESS_REMOTE_WRITE, &handle) == -EFAULT);
	CHECK(!ummunotify_cache_get(cache, buffer, 1, UMMUNOTIFY_ACCESS_REMOTE_READ, &handle));
	mr = ummunotify_handle_region(handle);
	CHECK(mr->pd == pd && mr->addr == buffer && mr->length == PAGE);
	ummunotify_handle_put(handle);
	ummunotify_cache_destroy(cache);
	CHECK(!ibv_dealloc_pd(pd));
}

static void *cancelled(void *has_finished)
{
	ummunotify_cache_options options = { .flags = UMMUNOTIFY_CACHE_REAPER };
	ummunotify_cache *cache;

	pthread_cancel(pthread_self());
	test_a_cache(0);
	CHECK(!ummunotify_cache_create(&backend, &options, &cache) && !ummunotify_cache_drain(cache));
	ummunotify_cache_destroy(cache);
	*(bool *)has_finished = true;
	pthread_testcancel();
	return NULL;
}

static void test_cancellation(void)
{
	bool has_finished = false;
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, cancelled, &has_finished) && !pthread_join(thread, &result));
	CHECK(has_finished && result == PTHREAD_CANCELED);
}

/* As Python's GIL is, it is held around each call of the library, and taken by each callback. */
static pthread_mutex_t interpreter = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void unpin_in_the_interpreter(void *context, void *region)
{
	pthread_mutex_lock(&interpreter);
	unpin(context, region);
	pthread_mutex_unlock(&interpreter);
}

static void test_a_callback_that_takes_its_callers_lock(void)
{
	ummunotify_cache *cache;

	pthread_mutex_lock(&interpreter);
	CHECK(!ummunotify_cache_create(&(ummunotify_backend){ pin, unpin_in_the_interpreter, NULL, false }, NULL, &cache));
	for (int round = 0; round < 5; round++) {
		char *buffer = map_at(NULL, PAGE);

		CHECK(length_for(cache, buffer, PAGE) && !munmap(buffer, PAGE) && !usleep(50000));
	}
	ummunotify_cache_destroy(cache);
	CHECK(live == 0 && !pthread_mutex_unlock(&interpreter));
}

/* With an argument, it makes just one miss, on bytes that were never written. */
int main(int argc, char **argv)
{
	ummunotify_cache *cache;

	(void)argv;
	if (argc > 1) {
		CHECK(!ummunotify_cache_create(&backend, NULL, &cache) && !ummunotify_cache_mode(cache));
		CHECK(length_for(cache, malloc(5000), 5000) >= 5000);
		ummunotify_cache_destroy(cache);
	} else {
		test_a_cache(UMMUNOTIFY_CACHE_ONE_THREAD);
		test_a_cache(UMMUNOTIFY_CACHE_NO_MERGING | UMMUNOTIFY_CACHE_CHECK);
		test_attachments();
		test_verbs();
		test_cancellation();
		alarm(60);
		test_a_callback_that_takes_its_callers_lock();
	}
	puts("ok");
	return 0;
}
