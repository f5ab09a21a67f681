/* An ordinary UCP program, for any release. It sends between two contexts of one process. */
#include "buffer.h"
#include <sched.h>
#include <ucp/api/ucp.h>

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

	memset(both[0].start, byte, LENGTH);
	memset(both[1].start, 0, LENGTH);
	receive = ucp_tag_recv_nbx(workers[1], both[1].start, LENGTH, 0, 0, &plain);
	wait_for(ucp_tag_send_nbx(endpoint, both[0].start, LENGTH, 0, &plain));
	wait_for(receive);
	return is_all(both[1].start, byte);
}

int main(void)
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
	CHECK(ucp_ep_create(workers[0], &peer, &endpoint) == UCS_OK);
	wait_for(ucp_ep_flush_nbx(endpoint, &(ucp_request_param_t){ 0 }));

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
