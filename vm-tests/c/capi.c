/* The C library, from C and from C++. With an argument, it expects no device. */
#include "check.h"
#include <poll.h>
#include <string.h>
#include <sys/wait.h>
#include <ummunotify.h>

#define FAILS(call, code, text) CHECK((call) == -(code) && strstr(ummunotify_last_error(), text))
#define NEEDS(call, name) FAILS(call, EINVAL, "`" name "` is a null pointer")

static const uint32_t READ = UMMUNOTIFY_ACCESS_READ;
static ummunotify_change last;
static int live, refuse;

static void count(const ummunotify_change *change, void *context)
{
	last = *change;
	++*(int *)context;
}

/* A region is a heap copy of the first byte, so the sanitizer sees a lost or doubled release. */
static int pin(void *context, void *address, size_t length, uint32_t access, void **region)
{
	CHECK(context == &live && length % PAGE == 0 && access == READ);
	if (refuse)
		return refuse;
	*region = strndup((char *)address, 1);
	__atomic_add_fetch(&live, 1, __ATOMIC_SEQ_CST);
	return 0;
}

static void unpin(void *context, void *region)
{
	free(region);
	__atomic_sub_fetch((int *)context, 1, __ATOMIC_SEQ_CST);
}

static const ummunotify_backend backend = { pin, unpin, &live, false };

static bool is_readable(int fd)
{
	struct pollfd wanted = { fd, POLLIN, 0 };

	CHECK(fd >= 0);
	return poll(&wanted, 1, 0) == 1;
}

static void child_succeeds(void)
{
	int status;

	CHECK(wait(&status) > 0 && status == 0);
}

static char first_byte(ummunotify_cache *cache, char *buffer)
{
	ummunotify_handle *handle;
	char byte;

	CHECK(!ummunotify_cache_get(cache, buffer + 1, 100, READ, &handle));
	byte = *(char *)ummunotify_handle_region(handle);
	ummunotify_handle_put(handle);
	return byte;
}

static void test_monitor(void)
{
	char *buffer = map_at(NULL, 2 * PAGE);
	ummunotify_monitor *monitor;
	int calls = 0;

	/* On older kernels the fork below would fire the watch. */
	CHECK(!madvise(buffer, 2 * PAGE, MADV_DONTFORK));
	CHECK(!ummunotify_monitor_open(&monitor));
	CHECK(!ummunotify_monitor_register(monitor, buffer, 2 * PAGE, 7));
	FAILS(ummunotify_monitor_register(monitor, buffer, 1, 7), EEXIST, "cookie 7");
	FAILS(ummunotify_monitor_register(monitor, buffer, 0, 8), EINVAL, "empty");
	FAILS(ummunotify_monitor_register(monitor, buffer, SIZE_MAX, 8), EINVAL, "beyond");
	FAILS(ummunotify_monitor_deregister(monitor, 8), ENOENT, "cookie 8");
	NEEDS(ummunotify_monitor_process(monitor, NULL, NULL), "callback");

	if (!fork()) {
		CHECK(ummunotify_changed(monitor));
		FAILS(ummunotify_monitor_deregister(monitor, 7), EBADF, "fork");
		FAILS(ummunotify_monitor_fd(monitor), EBADF, "fork");
		ummunotify_monitor_close(monitor);
		_exit(0);
	}
	child_succeeds();

	CHECK(!ummunotify_changed(monitor) && ummunotify_monitor_changed(monitor) == 0);
	replace_raw(buffer + PAGE, PAGE);
	CHECK(ummunotify_changed(monitor) && ummunotify_monitor_changed(monitor) == 1);
	CHECK(is_readable(ummunotify_monitor_fd(monitor)));
	CHECK(!ummunotify_monitor_process(monitor, count, &calls) && calls == 1);
	CHECK(last.cookie == 7 && last.address == buffer + PAGE && last.length == PAGE);
	CHECK(last.flags == (UMMUNOTIFY_CHANGE_EXACT | UMMUNOTIFY_CHANGE_UNMAPPED));
	CHECK(!ummunotify_changed(monitor) && !ummunotify_monitor_deregister(monitor, 7));
	ummunotify_monitor_close(monitor);
}

static void test_hooks(void)
{
	char *buffer = map_at(NULL, PAGE);
	ummunotify_hooks *hooks;
	uint64_t watch, first, second;
	int calls[2] = { 0, 0 };

	CHECK(!ummunotify_hooks_create(&hooks) && !ummunotify_hooks_support(hooks));
	CHECK(!ummunotify_hooks_subscribe(hooks, count, &calls[0], &first));
	CHECK(!ummunotify_hooks_subscribe(hooks, count, &calls[1], &second));
	NEEDS(ummunotify_hooks_subscribe(hooks, NULL, NULL, &first), "callback");
	NEEDS(ummunotify_hooks_watch(hooks, buffer, PAGE, NULL), "id");
	CHECK(!ummunotify_hooks_watch(hooks, buffer, PAGE, &watch));

	CHECK(!madvise(buffer, PAGE, MADV_DONTNEED) && calls[0] == 0);
	CHECK(!ummunotify_hooks_drain(hooks) && calls[0] == 1 && calls[1] == 1);
	CHECK(last.cookie == watch && (last.flags & UMMUNOTIFY_CHANGE_REPLACED));

	CHECK(!ummunotify_hooks_unsubscribe(hooks, first));
	replace_raw(buffer, PAGE);
	CHECK(is_readable(ummunotify_hooks_fd(hooks)));
	CHECK(!ummunotify_hooks_process(hooks) && calls[0] == 1 && calls[1] == 2);
	CHECK(!ummunotify_hooks_unwatch(hooks, watch));
	FAILS(ummunotify_hooks_unwatch(hooks, watch), ENOENT, "not registered");
	ummunotify_hooks_destroy(hooks);
}

static void test_cache(void)
{
	char *buffer = map_at(NULL, 2 * PAGE);
	ummunotify_handle *held, *none;
	ummunotify_cache *cache;
	ummunotify_stats stats;
	size_t length;
	void *address;

	CHECK(!ummunotify_cache_create(&backend, NULL, &cache) && !ummunotify_cache_mode(cache));
	buffer[0] = 'a';
	CHECK(!ummunotify_cache_get(cache, buffer + 5, 9, READ, &held));
	CHECK(!ummunotify_handle_range(held, &address, &length));
	CHECK(address == buffer && length == PAGE && first_byte(cache, buffer) == 'a');

	replace_raw(buffer, PAGE);
	buffer[0] = 'b';
	CHECK(is_readable(ummunotify_cache_fd(cache)) && first_byte(cache, buffer) == 'b');
	CHECK(!ummunotify_cache_stats(cache, &stats) && live == 2);
	CHECK(stats.hits == 1 && stats.misses == 2 && stats.unmapped == 1 && stats.entries == 1);
	CHECK(!ummunotify_cache_invalidate(cache, buffer, 1) && live == 1);
	CHECK(first_byte(cache, buffer) == 'b' && !ummunotify_cache_flush(cache) && live == 1);

	refuse = -EPERM;
	FAILS(ummunotify_cache_get(cache, buffer, 1, READ, &none), EPERM, "registration failed");
	refuse = 0;
	FAILS(ummunotify_cache_get(cache, NULL, 1, READ, &none), EFAULT, "not mapped");
	FAILS(ummunotify_cache_get(cache, buffer, 1, 256, &none), EINVAL, "unknown bit");
	NEEDS(ummunotify_cache_get(cache, buffer, 1, READ, NULL), "out");
	NEEDS(ummunotify_cache_stats(cache, NULL), "out");
	CHECK(!none && !ummunotify_cache_drain(cache));

	if (!fork()) {
		FAILS(ummunotify_cache_get(cache, buffer, 1, READ, &none), EBADF, "fork");
		FAILS(ummunotify_cache_stats(cache, &stats), EBADF, "fork");
		ummunotify_handle_put(held);
		ummunotify_cache_destroy(cache);
		_exit(live != 1);
	}
	child_succeeds();

	/* A handle outlives its cache. */
	ummunotify_cache_destroy(cache);
	CHECK(!ummunotify_handle_retain(held));
	ummunotify_handle_put(held);
	CHECK(live == 1 && *(char *)ummunotify_handle_region(held) == 'a');
	ummunotify_handle_put(held);
	CHECK(live == 0);
}

static void test_options(void)
{
	char *buffer = map_at(NULL, 2 * PAGE);
	ummunotify_cache_options options;
	ummunotify_cache *cache;

	memset(&options, 0, sizeof(options));
	options.max_entries = 1;
	options.flags = UMMUNOTIFY_CACHE_REAPER;
	CHECK(!ummunotify_cache_create(&backend, &options, &cache));
	CHECK(!first_byte(cache, buffer) && !first_byte(cache, buffer + PAGE) && live == 1);
	replace_raw(buffer, 2 * PAGE);
	while (__atomic_load_n(&live, __ATOMIC_SEQ_CST))
		usleep(1000);
	ummunotify_cache_destroy(cache);

	options.alignment = 5;
	FAILS(ummunotify_cache_create(&backend, &options, &cache), EINVAL, "alignment");
	options.policy = 9;
	FAILS(ummunotify_cache_create(&backend, &options, &cache), EINVAL, "policy");
	options.reserved[3] = 1;
	FAILS(ummunotify_cache_create(&backend, &options, &cache), EINVAL, "reserved");
	CHECK(!cache);
}

static void test_null_pointers(void)
{
	const ummunotify_backend half = { pin, NULL, NULL, false };
	ummunotify_handle *handle;
	ummunotify_cache *cache;
	uint64_t id;

	NEEDS(ummunotify_monitor_open(NULL), "out");
	NEEDS(ummunotify_monitor_register(NULL, &id, 1, 1), "monitor");
	NEEDS(ummunotify_monitor_deregister(NULL, 1), "monitor");
	NEEDS(ummunotify_monitor_changed(NULL), "monitor");
	NEEDS(ummunotify_monitor_process(NULL, count, NULL), "monitor");
	NEEDS(ummunotify_monitor_fd(NULL), "monitor");
	NEEDS(ummunotify_hooks_create(NULL), "out");
	NEEDS(ummunotify_hooks_support(NULL), "hooks");
	NEEDS(ummunotify_hooks_watch(NULL, &id, 1, &id), "hooks");
	NEEDS(ummunotify_hooks_unwatch(NULL, 1), "hooks");
	NEEDS(ummunotify_hooks_subscribe(NULL, count, NULL, &id), "hooks");
	NEEDS(ummunotify_hooks_unsubscribe(NULL, 1), "hooks");
	NEEDS(ummunotify_hooks_drain(NULL), "hooks");
	NEEDS(ummunotify_hooks_process(NULL), "hooks");
	NEEDS(ummunotify_hooks_fd(NULL), "hooks");
	NEEDS(ummunotify_cache_create(NULL, NULL, &cache), "backend");
	NEEDS(ummunotify_cache_create(&half, NULL, &cache), "deregister_region");
	NEEDS(ummunotify_cache_create(&backend, NULL, NULL), "out");
	NEEDS(ummunotify_cache_get(NULL, &id, 1, READ, &handle), "cache");
	NEEDS(ummunotify_cache_invalidate(NULL, &id, 1), "cache");
	NEEDS(ummunotify_cache_flush(NULL), "cache");
	NEEDS(ummunotify_cache_drain(NULL), "cache");
	NEEDS(ummunotify_cache_mode(NULL), "cache");
	NEEDS(ummunotify_cache_fd(NULL), "cache");
	NEEDS(ummunotify_cache_stats(NULL, NULL), "cache");
	NEEDS(ummunotify_handle_range(NULL, NULL, NULL), "handle");
	NEEDS(ummunotify_handle_retain(NULL), "handle");
	CHECK(ummunotify_changed(NULL) && !ummunotify_handle_region(NULL));
	ummunotify_monitor_close(NULL);
	ummunotify_hooks_destroy(NULL);
	ummunotify_cache_destroy(NULL);
	ummunotify_handle_put(NULL);
}

static void test_without_the_device(void)
{
	ummunotify_cache_options options;
	ummunotify_monitor *monitor;
	ummunotify_hooks *hooks;
	ummunotify_cache *cache;

	FAILS(ummunotify_monitor_open(&monitor), ENODEV, "modprobe");
	CHECK(!monitor && !ummunotify_hooks_create(&hooks) && !ummunotify_hooks_drain(hooks));
	FAILS(ummunotify_hooks_support(hooks), ENODEV, "modprobe");
	FAILS(ummunotify_hooks_fd(hooks), ENODEV, "modprobe");
	ummunotify_hooks_destroy(hooks);

	CHECK(!ummunotify_cache_create(&backend, NULL, &cache));
	FAILS(ummunotify_cache_mode(cache), ENODEV, "modprobe");
	CHECK(!first_byte(cache, map_at(NULL, PAGE)) && live == 0);
	ummunotify_cache_destroy(cache);
	memset(&options, 0, sizeof(options));
	options.policy = UMMUNOTIFY_POLICY_REQUIRED;
	FAILS(ummunotify_cache_create(&backend, &options, &cache), ENODEV, "modprobe");
}

int main(int argc, char **argv)
{
	(void)argv;
	alarm(300);
	CHECK(!*ummunotify_last_error());
	test_null_pointers();
	if (argc > 1) {
		test_without_the_device();
	} else {
		test_monitor();
		test_hooks();
		test_cache();
		test_options();
	}
	printf("ok %s\n", ummunotify_version());
	return 0;
}
