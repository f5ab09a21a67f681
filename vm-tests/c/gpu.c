/* gpu SCENE [FLAGS [ENTRIES]]: sends from the stand-in's GPU memory to itself, through our cache or a naive one. */
#include "cuda.h"
#include "loopback.h"
#include <string.h>
#include <ummunotify.h>

#define SCENE(name) if (!strcmp(argv[1], name))
#define LENGTH (128 << 10)

static ummunotify_cache *cache;
static struct ibv_mr *inbox;

static bool arrives_through(struct ibv_mr *mr, char *start)
{
	return arrives(inbox, mr, (uintptr_t)start, gpu_pages(start));
}

static bool is_fresh(char *start, size_t length)
{
	ummunotify_handle *handle;
	bool is_right;

	CHECK(!ummunotify_cache_get(cache, start, length, UMMUNOTIFY_ACCESS_READ, &handle));
	is_right = arrives_through(ummunotify_handle_region(handle), start);
	ummunotify_handle_put(handle);
	return is_right;
}

static bool hits(char *start, size_t length)
{
	ummunotify_handle *handle;

	CHECK(!ummunotify_cache_try_get(cache, start, length, UMMUNOTIFY_ACCESS_READ, &handle));
	ummunotify_handle_put(handle);
	return handle;
}

static void reallocate(char *start)
{
	char *again;

	CHECK(!cuMemFree_v2(start) && !cuMemAlloc_v2(&again, LENGTH) && again == start);
}

int main(int argc, char **argv)
{
	ummunotify_cache_options options = { .flags = argc > 2 ? atoi(argv[2]) : 0 };
	struct ibv_pd *domain = connect_to_itself();
	bool is_right = true;
	char *start;

	alarm(100);
	inbox = ibv_reg_mr(domain, map_at(NULL, PAGE), PAGE, IBV_ACCESS_LOCAL_WRITE);
	CHECK(!cuMemAlloc_v2(&start, LENGTH));
	SCENE("naive") {
		struct ibv_mr *kept = ibv_reg_mr(domain, start, LENGTH, 0);

		CHECK(arrives_through(kept, start));
		reallocate(start);
		return puts(arrives_through(kept, start) ? "right" : "WRONG") < 0;
	}
	CHECK(!ummunotify_cache_create_verbs(domain, 0, &options, &cache));
	SCENE("reallocated") {
		for (int round = 0; round < 3; round++) {
			is_right &= is_fresh(start, LENGTH) && is_fresh(start + 5000, 8) && is_fresh(start, LENGTH);
			reallocate(start);
		}
	}
	SCENE("remapped") {
		char *others[2];

		CHECK(!cuMemAllocManaged(others, LENGTH, 0) && !cuMemAllocAsync(others + 1, LENGTH, NULL));
		for (int round = 0; round < 4; round++) {
			is_right &= is_fresh(others[round % 2], LENGTH);
			gpu_remap(others[round % 2]);
		}
	}
	SCENE("tried") {
		char *host = map_at(NULL, LENGTH);

		CHECK(!hits(start, LENGTH) && !hits(host, LENGTH) && gpu_registrations == 0);
		CHECK(is_fresh(start, LENGTH) && is_fresh(host, LENGTH));
		gpu_queries = 0;
		CHECK(hits(start, LENGTH) && hits(host + PAGE, 8) && gpu_queries == 1);
		reallocate(start);
		replace_raw(host, LENGTH);
		CHECK(!hits(start, LENGTH) && !hits(host, LENGTH));
	}
	SCENE("time") {
		ummunotify_handle *handle;
		uint64_t id;

		for (int more = atoi(argv[3]) - 1; more > 0; more--)
			CHECK(is_fresh(start, LENGTH) && !cuMemAlloc_v2(&start, LENGTH));
		PRINT_TIME((ummunotify_cache_get(cache, start, LENGTH, UMMUNOTIFY_ACCESS_READ, &handle),
			    ummunotify_handle_put(handle)));
		PRINT_TIME(cuPointerGetAttribute(&id, 7, start));
	}
	SCENE("freed") {
		ummunotify_stats stats = { .pinned_bytes = 1 };

		CHECK(is_fresh(start, LENGTH) && hits(start, LENGTH) && !cuMemFree_v2(start));
		while (stats.pinned_bytes)
			CHECK(!usleep(10000) && !ummunotify_cache_stats(cache, &stats));
	}
	printf("%s, with %d registrations\n", is_right ? "right" : "WRONG", gpu_registrations);
	ummunotify_cache_destroy(cache);
	return 0;
}
