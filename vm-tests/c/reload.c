/* Loads and unloads the C library more often than a process has thread keys, with a reaper each time. */
#include "check.h"
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <ummunotify.h>

#define CALL(name, ...) ((__typeof__(name) *)dlsym(library, #name))(__VA_ARGS__)

/* It runs in a thread, since glibc unloads no library that a live thread has destructors in. */
static void *use(void *library)
{
	/* Neither callback is ever called. */
	const ummunotify_backend backend = { (void *)abort, (void *)abort, NULL, true };
	const ummunotify_cache_options options = { .policy = UMMUNOTIFY_POLICY_REQUIRED,
						   .flags = UMMUNOTIFY_CACHE_REAPER };
	ummunotify_cache *cache;

	CHECK(!CALL(ummunotify_cache_create, &backend, &options, &cache));
	CALL(ummunotify_cache_destroy, cache);
	return NULL;
}

int main(void)
{
	pthread_key_t key;
	pthread_t thread;

	/* This leaves ten keys, so that the test needs few rounds. */
	for (int taken = 0; taken < PTHREAD_KEYS_MAX - 10; taken++)
		CHECK(!pthread_key_create(&key, NULL));
	for (int round = 0; round < 30; round++) {
		void *library = dlopen("libummunotify.so.0", RTLD_NOW);

		CHECK(library && !pthread_create(&thread, NULL, use, library));
		CHECK(!pthread_join(thread, NULL) && !dlclose(library));
	}
	puts("ok");
	return 0;
}
