/* Says how many threads the preload has started when Open MPI first overwrites libc's code. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic int threads, patches;

static bool is_in(void *code, const char *library)
{
	Dl_info home;

	return dladdr(code, &home) && strstr(home.dli_fname, library);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *data)
{
	typeof(pthread_create) *real = dlsym(RTLD_NEXT, "pthread_create");

	threads += is_in(body, "libummunotify");
	return real(thread, attributes, body, data);
}

int mprotect(void *start, size_t length, int protection)
{
	if (protection & PROT_EXEC && is_in(__builtin_return_address(0), "libopen-pal") && !patches++)
		dprintf(STDOUT_FILENO, "patched after %d threads of ours\n", threads);
	return syscall(SYS_mprotect, start, length, protection);
}
