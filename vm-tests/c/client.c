/*
 * A client of the bare header, built as 64-bit and as 32-bit.
 * With an argument, it checks instead that this inherited descriptor is refused.
 */
#include <fcntl.h>
#include <linux/ummunotify.h>
#include <poll.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "check.h"

static int refused(int fd)
{
	struct ummunotify_event event;
	__u64 cookie = 1;

	CHECK(ioctl(fd, UMMUNOTIFY_UNREGISTER_REGION, &cookie) == -1 && errno == EBADF);
	CHECK(read(fd, &event, sizeof(event)) == -1 && errno == EBADF);
	CHECK(mmap(NULL, 8, PROT_READ, MAP_SHARED, fd, 0) == MAP_FAILED && errno == EBADF);
	return 0;
}

int main(int argc, char **argv)
{
	if (argc > 1)
		return refused(atoi(argv[1]));

	int fd = open("/dev/ummunotify", O_RDONLY | O_NONBLOCK);
	CHECK(fd >= 0);
	__u32 features = UMMUNOTIFY_FEATURE_REASONS | 1u << 31;
	CHECK(ioctl(fd, UMMUNOTIFY_EXCHANGE_FEATURES, &features) == 0);
	CHECK(features == UMMUNOTIFY_FEATURE_REASONS);
	volatile __u64 *counter = mmap(NULL, sizeof(*counter), PROT_READ, MAP_SHARED, fd, 0);
	CHECK(counter != MAP_FAILED && *counter == 0);

	char *buffer = map_at(NULL, 3 * PAGE);
	struct ummunotify_register_ioctl region = {
		.start = (uintptr_t)buffer,
		.end = (uintptr_t)buffer + 3 * PAGE,
		.user_cookie = 0x1122334455667788ull,
	};
	CHECK(ioctl(fd, UMMUNOTIFY_REGISTER_REGION, &region) == 0);
	CHECK(munmap(buffer + PAGE, PAGE) == 0);
	CHECK(*counter == 1);
	CHECK(poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, 0) == 1);

	struct ummunotify_event events[3];
	CHECK(read(fd, events, sizeof(events)) == 64);
	CHECK(events[0].type == UMMUNOTIFY_EVENT_TYPE_INVAL);
	CHECK(events[0].flags == (UMMUNOTIFY_EVENT_FLAG_HINT | UMMUNOTIFY_EVENT_FLAG_UNMAPPED));
	CHECK(events[0].hint_start == region.start + PAGE);
	CHECK(events[0].hint_end == region.start + 2 * PAGE);
	CHECK(events[0].user_cookie_counter == region.user_cookie);
	CHECK(events[1].type == UMMUNOTIFY_EVENT_TYPE_LAST && events[1].user_cookie_counter == 1);
	CHECK(ioctl(fd, UMMUNOTIFY_UNREGISTER_REGION, &region.user_cookie) == 0);

	/* The address space is the caller's own. */
	region.start = region.end = 1ull << 32;
	CHECK((ioctl(fd, UMMUNOTIFY_REGISTER_REGION, &region) == 0) == (sizeof(void *) == 8));

	printf("ok %zu\n", 8 * sizeof(void *));
	return 0;
}
