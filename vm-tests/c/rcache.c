/*
 * Makes a UCX cache of its own, as UCC does. Its backend only counts, unless ACCESS has the flags to
 * pin with. With BEYOND, it uses addresses beyond user space, as Intel's GPUs do. With DISTURB,
 * things that change no page come before its first hit. END says how it ends, if not in order. With HEAP,
 * its operations are where we do not look for them.
 */
#include "buffer.h"
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>

struct region {
	ucs_rcache_region_t base;
	struct ibv_mr *mr;
};

static int registrations;
static struct ibv_pd *domain;

static ucs_status_t count(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region,
			  uint16_t flags)
{
	(void)context, (void)cache, (void)arg, (void)flags;
	registrations++;
	if (domain)
		CHECK((((struct region *)region)->mr = (ibv_reg_mr)(domain, (void *)region->super.start, LENGTH,
								    atoi(getenv("ACCESS")))));
	return UCS_OK;
}

static void forget(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
	(void)context, (void)cache;
	CHECK(!domain || !ibv_dereg_mr(((struct region *)region)->mr));
}

/* Returns whether the lookup registered anew. */
static bool misses(ucs_rcache_t *cache, struct buffer buffer)
{
	int before = registrations;
	ucs_rcache_region_t *region;

	CHECK(ucs_rcache_get(cache, buffer.start, LENGTH, PAGE, PROT_READ, NULL, &region) == UCS_OK);
	ucs_rcache_region_put(cache, region);
	return registrations > before;
}

static ucs_rcache_t *new_cache(void)
{
	static const ucs_rcache_ops_t ops = { .mem_reg = count, .mem_dereg = forget };
	ucs_rcache_params_t params;
	ucs_rcache_t *cache;

	ucs_rcache_set_default_params(&params);
	params.region_struct_size = sizeof(struct region);
	params.ucm_events = UCM_EVENT_VM_UNMAPPED;
	params.ops = getenv("HEAP") ? memcpy(malloc(sizeof(ops)), &ops, sizeof(ops)) : &ops;
	params.flags = UCS_RCACHE_FLAG_PURGE_ON_FORK;
	CHECK(ucs_rcache_create(&params, "test", NULL, &cache) == UCS_OK);
	return cache;
}

static bool ends(const char *way)
{
	return getenv("END") && !strcmp(getenv("END"), way);
}

static void try_a_cache(void)
{
	struct buffer buffer = new_buffer(PUNCH);
	ucs_rcache_t *cache = new_cache();
	bool is_cached;

	memset(buffer.start, 1, LENGTH);
	if (getenv("BEYOND"))
		buffer.start = (char *)(1ul << 56);
	CHECK(misses(cache, buffer));
	if (getenv("DISTURB")) {
		CHECK(!madvise(buffer.start, LENGTH, MADV_PAGEOUT));
		if (fork() == 0)
			_exit(0);
		wait(NULL);
	}
	is_cached = !misses(cache, buffer);
	apply(PUNCH, buffer);
	if (ends("later"))
		sleep(3);
	if (ends("later") || ends("at-once"))
		raise(SIGKILL);
	printf("%s, %s\n", is_cached ? "cached" : "uncached", misses(cache, buffer) ? "fresh" : "stale");
	fflush(stdout);
	ucs_rcache_destroy(cache);
}

/* Only our code, and none of the test's, has a cancellation point in this miss after a change. */
static void *miss_while_cancelled(void *has_finished)
{
	ucs_rcache_t *cache = new_cache();
	struct buffer buffer = new_buffer(PUNCH);

	memset(buffer.start, 1, LENGTH);
	CHECK(misses(cache, buffer));
	apply(PUNCH, buffer);
	pthread_cancel(pthread_self());
	*(bool *)has_finished = misses(cache, buffer);
	pthread_testcancel();
	return NULL;
}

static void try_a_cancellation(void)
{
	bool has_finished = false;
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, miss_while_cancelled, &has_finished));
	CHECK(!pthread_join(thread, &result) && has_finished && result == PTHREAD_CANCELED);
}

/* With an argument, a forked child then does the same. With NO_HOOKS, UCX leaves libc alone. */
int main(int argc, char **argv)
{
	int status = 0;

	(void)argv;
	if (getenv("NO_HOOKS"))
		ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
	if (getenv("ACCESS"))
		domain = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
	if (ends("worker") && fork())
		return wait(NULL) < 0;
	try_a_cache();
	if (ends("9") || ends("15"))
		raise(atoi(getenv("END")));
	if (ends("wait"))
		pause();
	if (ends("_exit") || ends("worker"))
		_exit(0);
	if (ends("exec"))
		execlp("true", "true", NULL);
	if (ends("mask"))
		return system("grep SigCgt /proc/$PPID/status");
	if (getenv("CANCEL"))
		try_a_cancellation();
	if (argc > 1 && fork() == 0) {
		try_a_cache();
		_exit(0);
	}
	wait(&status);
	return status;
}
