/*
 * The hit that UCP inlines, compiled from the headers in UCX's source, which no package installs.
 * The context and the cache hold only what a hit reads, and the page table is that of libucs.
 */
#include <ucp/core/ucp_context.h>
#include <ucp/core/ucp_mm.inl>

#include "ucp.h"

const char peer_ucp_name[] = "UCP's inline path";

void *peer_ucp_create(void)
{
	ucp_context_h context = calloc(1, sizeof(*context));
	ucs_rcache_t *rcache = calloc(1, sizeof(*rcache));

	if (!context || !rcache)
		abort();
	peer_ucp_init_table(&rcache->pgtable);
	ucs_queue_head_init(&rcache->inv_q);
	ucs_list_head_init(&rcache->lru.list);
	/* As in a single-threaded MPI job. */
	context->mt_lock.mt_type = UCP_MT_TYPE_NONE;
	context->rcache = rcache;
	return context;
}

void peer_ucp_add(void *cache, size_t start, size_t end)
{
	ucp_context_h context = cache;
	ucp_mem_h memh = calloc(1, sizeof(*memh));

	if (!memh)
		abort();
	memh->context = context;
	memh->md_map = 1;
	memh->uct_flags = UCT_MD_MEM_ACCESS_ALL;
	peer_ucp_insert(&context->rcache->pgtable, &memh->super, start, end);
}

static UCS_F_ALWAYS_INLINE size_t use(void *cache, size_t start, size_t length)
{
	ucp_mem_h memh;
	size_t key;

	if (ucp_memh_get(cache, (void *)start, length, UCS_MEMORY_TYPE_HOST, 1, UCT_MD_MEM_ACCESS_LOCAL_READ,
			 "bench", &memh) != UCS_OK)
		abort();
	key = memh->md_map;
	TRANSFER(key);
	ucp_memh_put(memh);
	return key;
}

LAPS(peer_ucp)

/* The rest of UCP, which no hit reaches. */

ucp_mem_dummy_handle_t ucp_mem_dummy_handle;

void ucp_memh_put_slow(ucp_context_h context, ucp_mem_h memh)
{
	abort();
}

ucs_status_t ucp_memh_get_slow(ucp_context_h context, void *address, size_t length,
			       ucs_memory_type_t mem_type, ucp_md_map_t reg_md_map,
			       unsigned uct_flags, const char *alloc_name, ucp_mem_h *memh_p)
{
	abort();
}
