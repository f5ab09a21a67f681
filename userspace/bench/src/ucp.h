/* UCP's hit, as ucp-inline.c or ucp-stand-in.c gives it, and what its users share. */
#include <stdlib.h>
#include <sys/mman.h>
#include <ucs/memory/rcache.h>

/* What the tables call it. */
extern const char peer_ucp_name[];

void *peer_ucp_create(void);
void peer_ucp_add(void *cache, size_t start, size_t end);
/* A get and its put for each key. Every one must be a hit. */
void peer_ucp_hits(void *cache, const size_t *starts, size_t count, size_t length);
/* The same, where each lookup needs the key that the last one found. */
void peer_ucp_chain(void *cache, const size_t *starts, size_t count, size_t length);

/* Where the transfer would be. */
#define TRANSFER(key) __asm__ volatile("" : : "r"(key) : "memory")

/* Defines both loops over `use`, which does one get and its put, and returns the key. */
#define LAPS(name)                                                                                         \
	__attribute__((noipa)) void name##_hits(void *cache, const size_t *starts, size_t count, size_t length) \
	{                                                                                                  \
		for (const size_t *start = starts; start < starts + count; start++)                        \
			use(cache, *start, length);                                                        \
	}                                                                                                  \
	__attribute__((noipa)) void name##_chain(void *cache, const size_t *starts, size_t count, size_t length) \
	{                                                                                                  \
		size_t key = 0;                                                                            \
		for (const size_t *start = starts; start < starts + count; start++)                        \
			key = use(cache, *start + (key >> 63), length);                                    \
	}

static inline ucs_pgt_dir_t *new_directory(const ucs_pgtable_t *table)
{
	return aligned_alloc(16, (sizeof(ucs_pgt_dir_t) + 15) & ~15ul);
}

static inline void free_directory(const ucs_pgtable_t *table, ucs_pgt_dir_t *directory)
{
	free(directory);
}

static inline void peer_ucp_init_table(ucs_pgtable_t *table)
{
	if (ucs_pgtable_init(table, new_directory, free_directory) != UCS_OK)
		abort();
}

static inline void peer_ucp_insert(ucs_pgtable_t *table, ucs_rcache_region_t *region, size_t start,
			    size_t end)
{
	region->super = (ucs_pgt_region_t){ start, end };
	region->flags = UCS_RCACHE_REGION_FLAG_REGISTERED;
	region->prot = PROT_READ | PROT_WRITE;
	region->refcount = 1;
	if (ucs_pgtable_insert(table, &region->super) != UCS_OK)
		abort();
}
