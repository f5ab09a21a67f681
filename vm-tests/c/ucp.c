/*
 * An ordinary UCP program, for any release. It sends between two contexts of one process. With
 * GPU defined, it uses the stand-in's memory. With "dying", its connections end in the middle of a message.
 */
#include "buffer.h"
#include <sched.h>
#include <ucp/api/ucp.h>
#ifdef GPU
#include "cuda.h"
#else
#define gpu_pages(start) (start)
#endif

static ucp_worker_h workers[2];
static ucp_ep_h endpoint;

static void wait_for(ucs_status_ptr_t request)
{
	CHECK(!UCS_PTR_IS_ERR(request));
	while (request && ucp_request_check_status(request) == UCS_INPROGRESS)
		if (ucp_worker_progress(workers[0]) + ucp_worker_progress(workers[1]) == 0)
			sched_yield();
	if (request)
		ucp_request_free(request);
}

static bool transfer(struct buffer both[2], char byte)
{
	const ucp_request_param_t plain = { 0 };
	ucs_status_ptr_t receive;

	memset(gpu_pages(both[0].start), byte, LENGTH);
	memset(gpu_pages(both[1].start), 0, LENGTH);
	receive = ucp_tag_recv_nbx(workers[1], both[1].start, LENGTH, 0, 0, &plain);
	wait_for(ucp_tag_send_nbx(endpoint, both[0].start, LENGTH, 0, &plain));
	wait_for(receive);
	return is_all(gpu_pages(both[1].start), byte);
}

#ifdef GPU
static int time_a_hit(ucp_context_h context, int entries)
{
	ucp_mem_map_params_t params = { .length = LENGTH, .memory_type = UCS_MEMORY_TYPE_CUDA,
		.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
			      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE };
	ucp_mem_h memory;

	for (int at = 0; at < entries; at++)
		CHECK(!cuMemAlloc_v2((char **)&params.address, LENGTH) && !ucp_mem_map(context, &params, &memory) &&
		      !ucp_mem_unmap(context, memory));
	PRINT_TIME((ucp_mem_map(context, &params, &memory), ucp_mem_unmap(context, memory)));
	return gpu_registrations != entries;
}

static int send_from_the_gpu(void)
{
	struct buffer both[2];
	bool is_right = true;

	for (int round = 0; round < 3; round++) {
		CHECK(!cuMemAlloc_v2(&both[0].start, LENGTH) && !cuMemAlloc_v2(&both[1].start, LENGTH));
		for (int message = 1; message <= 4; message++)
			is_right &= transfer(both, 4 * round + message);
		CHECK(!cuMemFree_v2(both[0].start) && !cuMemFree_v2(both[1].start));
	}
	return printf("%s, with %d registrations\n", is_right ? "right" : "WRONG", gpu_registrations) < 0;
}
#endif

static void ignore(void *argument, ucp_ep_h failed, ucs_status_t status)
{
	(void)argument, (void)failed, (void)status;
}

/* The receiver has given the sender its key by then. */
static int lose_the_sender(ucp_ep_params_t *peer)
{
	const ucp_request_param_t plain = { 0 };
	struct buffer both[2] = { new_buffer(MREMAP), new_buffer(MREMAP) };
	ucs_status_ptr_t receive;
	ucp_ep_h back;
	size_t size;

	CHECK(ucp_worker_get_address(workers[0], (ucp_address_t **)&peer->address, &size) == UCS_OK);
	CHECK(ucp_ep_create(workers[1], peer, &back) == UCS_OK && transfer(both, 1));
	receive = ucp_tag_recv_nbx(workers[1], both[1].start, LENGTH, 0, 0, &plain);
	ucp_tag_send_nbx(endpoint, both[0].start, LENGTH, 0, &plain);
	for (int round = 0; round < 100; round++)
		ucp_worker_progress(workers[1]), usleep(1000);
	for (int fd = 3; fd < 1000; fd++)
		if (!getpeername(fd, &(struct sockaddr){ 0 }, &(socklen_t){ 0 }))
			shutdown(fd, SHUT_RDWR);
	for (int round = 0; round < 1000 && receive && ucp_request_check_status(receive) == UCS_INPROGRESS; round++)
		ucp_worker_progress(workers[1]), usleep(1000);
	return puts("the receiver has survived") < 0;
}

int main(int argc, char **argv)
{
	ucp_params_t params = { .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG };
	ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS };
	ucp_address_t *address;
	ucp_context_h context;
	size_t size;

	alarm(300);
	for (int side = 0; side < 2; side++) {
		CHECK(ucp_init(&params, NULL, &context) == UCS_OK);
		CHECK(ucp_worker_create(context, &(ucp_worker_params_t){ 0 }, &workers[side]) == UCS_OK);
	}
	CHECK(ucp_worker_get_address(workers[1], &address, &size) == UCS_OK);
	peer.address = address;
	if (argc > 1 && !strcmp(argv[1], "dying")) {
		peer.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
		peer.err_mode = UCP_ERR_HANDLING_MODE_PEER;
		peer.err_handler.cb = ignore;
	}
	CHECK(ucp_ep_create(workers[0], &peer, &endpoint) == UCS_OK);
	wait_for(ucp_ep_flush_nbx(endpoint, &(ucp_request_param_t){ 0 }));
	if (peer.err_handler.cb)
		return lose_the_sender(&peer);
#ifdef GPU
	return argc > 1 ? time_a_hit(context, atoi(argv[1])) : send_from_the_gpu();
#endif

	for (int side = 0; side < 2; side++) {
		int wrong = 0;

		for (enum change change = 0; change < UNSEEN_CHANGES; change++) {
			struct buffer both[2] = { new_buffer(change), new_buffer(change) };

			CHECK(transfer(both, 1) && transfer(both, 1));
			apply(change, both[side]);
			wrong += !transfer(both, 2);
		}
		print_result("two-sided", side ? "receiver" : "sender", wrong, UNSEEN_CHANGES);
	}
	/* Some programs end so, and run no destructor. */
	if (getenv("ABRUPTLY"))
		_exit(0);
	return 0;
}
