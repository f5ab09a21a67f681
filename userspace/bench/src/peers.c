/* Sets up the peers' caches through their public interfaces. peers.rs does the rest. */
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <stdlib.h>
#include <string.h>
#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>

struct backend {
	void *context;
	void *(*pin)(void *context, size_t start, size_t end);
	void (*unpin)(void *pinned);
};

struct region {
	ucs_rcache_region_t super;
	void *pinned;
};

static ucs_status_t reg(void *context, ucs_rcache_t *rcache, void *arg, ucs_rcache_region_t *region,
			uint16_t flags)
{
	struct backend *backend = context;
	void *pinned = backend->pin(backend->context, region->super.start, region->super.end);

	(void)rcache, (void)arg, (void)flags;
	((struct region *)region)->pinned = pinned;
	return pinned ? UCS_OK : UCS_ERR_IO_ERROR;
}

static void dereg(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *region)
{
	(void)rcache;
	((struct backend *)context)->unpin(((struct region *)region)->pinned);
}

static void merge(void *context, ucs_rcache_t *rcache, void *arg, ucs_rcache_region_t *region)
{
	(void)context, (void)rcache, (void)arg, (void)region;
}

static void dump(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *region, char *text,
		 size_t size)
{
	(void)context, (void)rcache, (void)region;
	memset(text, 0, size);
}

ucs_rcache_t *peer_ucx_create(struct backend *backend, size_t max_regions)
{
	static const ucs_rcache_ops_t ops = {
		.mem_reg = reg, .mem_dereg = dereg, .merge = merge, .dump_region = dump
	};
	ucs_rcache_params_t params;
	ucs_rcache_t *rcache;

	ucs_rcache_set_default_params(&params);
	params.region_struct_size = sizeof(struct region);
	params.ucm_events = UCM_EVENT_VM_UNMAPPED;
	params.ops = &ops;
	params.context = backend;
	params.max_regions = max_regions;
	return ucs_rcache_create(&params, "bench", NULL, &rcache) == UCS_OK ? rcache : NULL;
}

struct fid_domain *peer_fabric_open(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;

	hints->fabric_attr->prov_name = strdup("verbs");
	hints->ep_attr->type = FI_EP_MSG;
	hints->caps = FI_MSG | FI_RMA;
	hints->mode = FI_RX_CQ_DATA;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	if (fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info) ||
	    fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL))
		return NULL;
	return domain;
}

/* One lookup and its release. Returns the key. */
uint64_t peer_fabric_use(struct fid_domain *domain, void *address, size_t length)
{
	struct fid_mr *mr;
	uint64_t key;

	if (fi_mr_reg(domain, address, length, FI_SEND | FI_RECV, 0, 0, 0, &mr, NULL))
		abort();
	key = fi_mr_key(mr);
	fi_close(&mr->fid);
	return key;
}
