/* A preload that makes the module look like one without UMMUNOTIFY_FEATURE_PRIVATE_FRAMES. */
#include <linux/ummunotify.h>
#include <sys/syscall.h>
#include <unistd.h>

int ioctl(int fd, unsigned long command, void *argument)
{
	if ((__u32)command == UMMUNOTIFY_EXCHANGE_FEATURES)
		*(__u32 *)argument &= ~UMMUNOTIFY_FEATURE_PRIVATE_FRAMES;
	return syscall(SYS_ioctl, fd, command, argument);
}
