/*
 * Registers memory from a thread that has little room, and prints how much of its stack that took.
 * As a library, its constructor and its destructor wait for a thread that registers and starts a program.
 */
#include "check.h"
#include <infiniband/verbs.h>
#include <pthread.h>
#include <string.h>

#define ROOM (64 << 10)

static struct ibv_pd *domain;

static void *pin_and_release(void *unused)
{
	char *start = map_at(NULL, PAGE);
	struct ibv_mr *mr = ibv_reg_mr(domain, start, PAGE, IBV_ACCESS_LOCAL_WRITE);

	CHECK(mr && !munmap(start, PAGE) && !ibv_dereg_mr(mr));
	return unused;
}

static void open_the_device(void)
{
	alarm(100);
	CHECK((domain = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]))));
}

#ifdef LIBRARY
static void *work(void *unused)
{
	CHECK(!pclose(popen("true", "r")));
	return pin_and_release(unused);
}

__attribute__((constructor, destructor)) static void wait_for_a_thread(void)
{
	pthread_t thread;

	open_the_device();
	CHECK(!pthread_create(&thread, NULL, work, NULL) && !pthread_join(thread, NULL));
}

int main(void)
{
	return puts("done") < 0;
}
#else
/* Each thread has this on its stack, ours too. */
_Thread_local char storage[1 << 20];

int main(void)
{
	size_t size = sizeof(storage) + ROOM, unused = 0;
	char *stack = memset(map_at(NULL, size), 0x5a, size);
	pthread_attr_t attributes;
	pthread_t thread;

	open_the_device();
	CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstack(&attributes, stack, size));
	CHECK(!pthread_create(&thread, &attributes, pin_and_release, storage) && !pthread_join(thread, NULL));
	while (stack[unused] == 0x5a)
		unused++;
	printf("%zu\n", ROOM - unused);
	return 0;
}
#endif
