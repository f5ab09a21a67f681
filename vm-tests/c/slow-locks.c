/* With this, other threads than the first keep libnl's lock for long enough that a fork will meet it. */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

int pthread_rwlock_wrlock(pthread_rwlock_t *lock)
{
	typeof(pthread_rwlock_wrlock) *real = dlsym(RTLD_NEXT, "pthread_rwlock_wrlock");
	int status = real(lock);
	Dl_info home;

	if (gettid() != getpid() && dladdr(lock, &home) && strstr(home.dli_fname, "libnl"))
		usleep(20000);
	return status;
}
