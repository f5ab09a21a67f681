/* The registration caches of unmodified UCP, Open MPI and libfabric, behind one interface. */
#pragma once

#include "peers.c"
#include <infiniband/verbs.h>
#include <mpi.h>
#include <stdio.h>
#include <ucp/api/ucp.h>

#define MUST(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), exit(1)))

struct stack {
	const char *name;
	/* Makes a cache. */
	void *(*open)(void);
	/* Looks a buffer up, and releases it. */
	void (*use)(void *cache, void *start, size_t length);
};

static void *open_ucp(void)
{
	ucp_params_t params = { .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG };
	ucp_context_h context;

	MUST(ucp_init(&params, NULL, &context) == UCS_OK);
	return context;
}

static void use_ucp(void *context, void *start, size_t length)
{
	ucp_mem_map_params_t params = {
		.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
		.address = start,
		.length = length,
	};
	ucp_mem_h memory;

	MUST(ucp_mem_map(context, &params, &memory) == UCS_OK);
	ucp_mem_unmap(context, memory);
}

/* Debian leaves out some of the headers that declare these. */
struct rcache_resources {
	const char *name;
	void *data;
	size_t registration_size;
	int (*pin)(void *data, void *start, size_t length, void *registration);
	int (*unpin)(void *data, void *registration);
};

struct rcache {
	void *component;
	int (*get)(struct rcache *, void *start, size_t length, uint32_t flags, int access, void **out);
	int (*put)(struct rcache *, void *registration);
};

struct registration {
	char open_mpis[512];
	struct ibv_mr *mr;
};

struct rcache *mca_rcache_base_module_create(const char *, void *, struct rcache_resources *);

static int pin(void *domain, void *start, size_t length, void *registration)
{
	return !(((struct registration *)registration)->mr = ibv_reg_mr(domain, start, length, IBV_ACCESS_LOCAL_WRITE));
}

static int unpin(void *domain, void *registration)
{
	(void)domain;
	return ibv_dereg_mr(((struct registration *)registration)->mr);
}

static void finalize(void)
{
	MPI_Finalize();
}

static void *open_rcache_at(int level)
{
	struct ibv_pd *domain = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
	struct rcache_resources resources = { "bench", domain, sizeof(struct registration), pin, unpin };
	int is_started;

	MPI_Initialized(&is_started);
	MUST(is_started || (!MPI_Init_thread(NULL, NULL, level, &level) && !atexit(finalize)));
	resources.name = is_started ? "second" : "first";
	return mca_rcache_base_module_create("grdma", NULL, &resources);
}

static void *open_rcache(void)
{
	return open_rcache_at(MPI_THREAD_SINGLE);
}

static void *open_rcache_for_threads(void)
{
	return open_rcache_at(MPI_THREAD_MULTIPLE);
}

static void use_rcache(void *cache, void *start, size_t length)
{
	struct rcache *rcache = cache;
	void *registration;

	MUST(rcache->get(rcache, start, length, 0, 0, &registration) == 0);
	rcache->put(rcache, registration);
}

static void *open_fabric(void)
{
	return peer_fabric_open();
}

static void use_fabric(void *domain, void *start, size_t length)
{
	peer_fabric_use(domain, start, length);
}

static const struct stack STACKS[] = {
	{ "ucp", open_ucp, use_ucp },
	{ "rcache", open_rcache, use_rcache },
	{ "threads", open_rcache_for_threads, use_rcache },
	{ "fabric", open_fabric, use_fabric },
};
