/* Each way in which libc itself releases memory must be reported, in a static binary too. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/ummunotify.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"

#define MIB (1 << 20)

static int fd;
static __u64 cookie;

static void watch(const volatile void *address)
{
	struct ummunotify_register_ioctl region = {
		.start = (uintptr_t)address,
		.end = (uintptr_t)address + 1,
		.user_cookie = ++cookie,
	};

	CHECK(ioctl(fd, UMMUNOTIFY_REGISTER_REGION, &region) == 0);
}

static void expect_event(const char *way)
{
	struct ummunotify_event events[2];

	CHECK(read(fd, events, sizeof(events)) == sizeof(events));
	CHECK(events[0].user_cookie_counter == cookie);
	CHECK(ioctl(fd, UMMUNOTIFY_UNREGISTER_REGION, &cookie) == 0);
	printf("%s ", way);
}

static void *watch_own_stack(void *unused)
{
	volatile char deep[MIB];

	deep[0] = 1;
	watch(deep);
	return unused;
}

int main(void)
{
	fd = open("/dev/ummunotify", O_RDONLY | O_NONBLOCK);
	CHECK(fd >= 0);

	CHECK(mallopt(M_MMAP_THRESHOLD, MIB));
	char *buffer = calloc(1, 2 * MIB);
	watch(buffer);
	free(buffer);
	expect_event("free");

	buffer = map_at(NULL, PAGE);
	watch(buffer);
	CHECK(syscall(SYS_munmap, buffer, PAGE) == 0);
	expect_event("munmap");

	buffer = calloc(1, MIB / 2);
	CHECK(buffer < (char *)sbrk(0));
	watch(buffer + MIB / 2 - 1);
	free(buffer);
	malloc_trim(0);
	expect_event("brk");

	pthread_t thread;
	CHECK(pthread_create(&thread, NULL, watch_own_stack, NULL) == 0);
	CHECK(pthread_join(thread, NULL) == 0);
	expect_event("thread");

#ifndef STATIC
	void *library = dlopen("libm.so.6", RTLD_NOW);
	CHECK(library);
	watch(dlsym(library, "signgam"));
	CHECK(dlclose(library) == 0);
	expect_event("dlclose");
#endif
	return 0;
}
