/*
 * Stands in for ucp-inline.c where UCX's source cannot be had. It takes the same steps: a lookup in
 * libucs's own page table, the checks, a plain count, and the LRU list. It leaves out UCP's checks
 * for a lock, which can only favour UCX.
 */
#include "ucp.h"

const char peer_ucp_name[] = "a stand-in for UCP's inline path";

struct memory {
	ucs_rcache_region_t region;
	uint64_t domains;
};

struct cache {
	ucs_pgtable_t table;
	ucs_list_link_t invalidations, idle;
};

void *peer_ucp_create(void)
{
	struct cache *cache = malloc(sizeof(*cache));

	if (!cache)
		abort();
	peer_ucp_init_table(&cache->table);
	ucs_list_head_init(&cache->invalidations);
	ucs_list_head_init(&cache->idle);
	return cache;
}

void peer_ucp_add(void *cache, size_t start, size_t end)
{
	struct memory *memory = calloc(1, sizeof(*memory));

	if (!memory)
		abort();
	memory->domains = 1;
	peer_ucp_insert(&((struct cache *)cache)->table, &memory->region, start, end);
}

static inline size_t use(void *opaque, size_t start, size_t length)
{
	struct cache *cache = opaque;
	struct memory *memory;
	ucs_rcache_region_t *region;

	if (!ucs_list_is_empty(&cache->invalidations))
		abort();
	memory = (struct memory *)ucs_pgtable_lookup(&cache->table, start);
	if (!memory)
		abort();
	region = &memory->region;
	if (start + length > region->super.end || !(region->flags & UCS_RCACHE_REGION_FLAG_REGISTERED) ||
	    ~region->prot & (PROT_READ | PROT_WRITE) || !(memory->domains & 1))
		abort();
	region->refcount++;
	if (region->lru_flags) {
		ucs_list_del(&region->lru_list);
		region->lru_flags = 0;
	}
	TRANSFER(memory->domains);
	if (!region->lru_flags) {
		ucs_list_add_tail(&cache->idle, &region->lru_list);
		region->lru_flags = 1;
	}
	if (!--region->refcount)
		abort();
	return memory->domains;
}

LAPS(peer_ucp)
