/*
 * Soft-RoCE can report a queue's last entry twice, and UCX then aborts as it shuts down, with or
 * without us. In an MPI program, this drops the repeats, as an adapter would.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	static char has_reported[1 << 16];
	void *verbs = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
	__typeof__(ibv_get_async_event) *get = dlsym(verbs, "ibv_get_async_event");
	__typeof__(ibv_ack_async_event) *acknowledge = dlsym(verbs, "ibv_ack_async_event");

	while (get(context, event) == 0) {
		if (event->event_type != IBV_EVENT_QP_LAST_WQE_REACHED ||
		    !__atomic_test_and_set(&has_reported[event->element.qp->qp_num & 0xffff], __ATOMIC_RELAXED))
			return 0;
		acknowledge(event);
	}
	return -1;
}
