/*
 * Times one operation of an unmodified library, for preload_costs.rs to run with and without the
 * launcher. It prints nanoseconds, which are instructions when the guest's clock counts those.
 */
#include "peers.c"
#include <mpi.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <ucp/api/ucp.h>

#define LENGTH (64 << 10)
#define MUST(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), exit(1)))

static void *buffer;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

/* The least of 30 batches, which leaves out the first miss and the timer's interrupts. */
static void report(void (*operation)(void))
{
	double least = 1e18;

	for (int batch = 0; batch < 30; batch++) {
		double began = now(), took;

		for (int call = 0; call < 100; call++)
			operation();
		took = (now() - began) / 100;
		least = took < least ? took : least;
	}
	printf("%.0f\n", least);
}

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;

static void start_ucp(void)
{
	ucp_params_t params = { .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG };
	ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS };
	ucp_address_t *address;
	size_t size;

	MUST(ucp_init(&params, NULL, &context) == UCS_OK);
	MUST(ucp_worker_create(context, &(ucp_worker_params_t){ 0 }, &worker) == UCS_OK);
	MUST(ucp_worker_get_address(worker, &address, &size) == UCS_OK);
	peer.address = address;
	MUST(ucp_ep_create(worker, &peer, &endpoint) == UCS_OK);
}

static void ucp_hit(void)
{
	ucp_mem_map_params_t params = {
		.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
		.address = buffer,
		.length = LENGTH,
	};
	ucp_mem_h memory;

	MUST(ucp_mem_map(context, &params, &memory) == UCS_OK);
	ucp_mem_unmap(context, memory);
}

static void small_message(void)
{
	const ucp_request_param_t plain = { 0 };
	ucs_status_ptr_t receive = ucp_tag_recv_nbx(worker, buffer, 8, 0, 0, &plain);

	MUST(ucp_tag_send_nbx(endpoint, "8 bytes", 8, 0, &plain) == NULL);
	while (ucp_request_check_status(receive) == UCS_INPROGRESS)
		ucp_worker_progress(worker);
	ucp_request_free(receive);
}

/* Debian leaves out some of the headers that declare these. */
struct rcache_resources {
	const char *name;
	void *data;
	size_t registration_size;
	int (*pin)(void *data, void *start, size_t length, void *registration);
	int (*unpin)(void *data, void *registration);
};

static struct rcache {
	void *component;
	int (*get)(struct rcache *, void *start, size_t length, uint32_t flags, int access, void **out);
	int (*put)(struct rcache *, void *registration);
} *rcache;

struct rcache *mca_rcache_base_module_create(const char *, void *, struct rcache_resources *);

static int pin_nothing(void *data, void *start, size_t length, void *registration)
{
	(void)data, (void)start, (void)length, (void)registration;
	return 0;
}

static int unpin_nothing(void *data, void *registration)
{
	(void)data, (void)registration;
	return 0;
}

static void rcache_hit(void)
{
	void *registration;

	MUST(rcache->get(rcache, buffer, LENGTH, 0, 0, &registration) == 0);
	rcache->put(rcache, registration);
}

static struct fid_domain *domain;

static void fabric_hit(void)
{
	peer_fabric_use(domain, buffer, LENGTH);
}

static void discard(void)
{
	madvise(buffer, LENGTH, MADV_DONTNEED);
}

int main(int argc, char **argv)
{
	MUST(argc == 2);
	buffer = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memset(buffer, 1, LENGTH);
	if (!strcmp(argv[1], "ucp") || !strcmp(argv[1], "small")) {
		start_ucp();
		report(argv[1][0] == 'u' ? ucp_hit : small_message);
	} else if (!strcmp(argv[1], "rcache")) {
		struct rcache_resources resources = { "bench", NULL, 1024, pin_nothing, unpin_nothing };

		MPI_Init(NULL, NULL);
		MUST((rcache = mca_rcache_base_module_create("grdma", NULL, &resources)));
		report(rcache_hit);
		MPI_Finalize();
	} else if (!strcmp(argv[1], "fabric")) {
		MUST((domain = peer_fabric_open()));
		report(fabric_hit);
	} else {
		report(discard);
	}
	return 0;
}
