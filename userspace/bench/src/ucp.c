/*
 * The steps of a hit in UCP 1.18, which inlines them and so has no function to call: a lookup in
 * libucs's own page table, the checks, a plain count, and the LRU list, all with no lock.
 *
 * It leaves out UCP's checks for a lock, for logging and for profiling, which can only favour UCX.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <ucs/memory/rcache.h>

struct memory {
	ucs_rcache_region_t region;
	uint64_t domains;
};

struct cache {
	ucs_pgtable_t table;
	ucs_list_link_t invalidations, idle;
};

static ucs_pgt_dir_t *new_directory(const ucs_pgtable_t *table)
{
	(void)table;
	return aligned_alloc(16, (sizeof(ucs_pgt_dir_t) + 15) & ~15ul);
}

static void free_directory(const ucs_pgtable_t *table, ucs_pgt_dir_t *directory)
{
	(void)table;
	free(directory);
}

struct cache *peer_ucp_create(void)
{
	struct cache *cache = malloc(sizeof(*cache));

	if (!cache || ucs_pgtable_init(&cache->table, new_directory, free_directory) != UCS_OK)
		abort();
	ucs_list_head_init(&cache->invalidations);
	ucs_list_head_init(&cache->idle);
	return cache;
}

void peer_ucp_add(struct cache *cache, size_t start, size_t end)
{
	struct memory *memory = calloc(1, sizeof(*memory));

	if (!memory)
		abort();
	memory->region.super = (ucs_pgt_region_t){ start, end };
	memory->region.flags = UCS_RCACHE_REGION_FLAG_REGISTERED;
	memory->region.prot = PROT_READ | PROT_WRITE;
	memory->region.refcount = memory->domains = 1;
	if (ucs_pgtable_insert(&cache->table, &memory->region.super) != UCS_OK)
		abort();
}

/* A get and its put for each key. Every one must be a hit. */
void peer_ucp_hits(struct cache *cache, const size_t *starts, size_t count, size_t length)
{
	for (const size_t *start = starts; start < starts + count; start++) {
		struct memory *memory;
		ucs_rcache_region_t *region;

		if (!ucs_list_is_empty(&cache->invalidations))
			abort();
		memory = (struct memory *)ucs_pgtable_lookup(&cache->table, *start);
		if (!memory)
			abort();
		region = &memory->region;
		if (*start + length > region->super.end || !(region->flags & UCS_RCACHE_REGION_FLAG_REGISTERED) ||
		    ~region->prot & (PROT_READ | PROT_WRITE) || !(memory->domains & 1))
			abort();
		region->refcount++;
		if (region->lru_flags) {
			ucs_list_del(&region->lru_list);
			region->lru_flags = 0;
		}

		/* The transfer would be here. */
		__asm__ volatile("" : : "r"(memory) : "memory");

		if (!region->lru_flags) {
			ucs_list_add_tail(&cache->idle, &region->lru_list);
			region->lru_flags = 1;
		}
		if (!--region->refcount)
			abort();
	}
}
