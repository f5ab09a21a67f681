/* A queue on Soft-RoCE that is connected to itself. */
#pragma once

#include "check.h"
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdbool.h>

static struct ibv_qp *queue;
static struct ibv_cq *completions;

static struct ibv_pd *connect_to_itself(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = ibv_open_device(devices[0]);
	struct ibv_pd *domain = ibv_alloc_pd(context);
	struct ibv_qp_attr state = { .qp_state = IBV_QPS_INIT, .port_num = 1 };

	ibv_free_device_list(devices);
	completions = ibv_create_cq(context, 16, NULL, NULL, 0);
	CHECK((queue = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.send_cq = completions, .recv_cq = completions, .cap = { 8, 32, 1, 1, 0 },
		.qp_type = IBV_QPT_RC, .pd = domain, .send_ops_flags = IBV_QP_EX_WITH_SEND,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS })));
	CHECK(!ibv_modify_qp(queue, &state, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	state = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = queue->qp_num,
				      .ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 1, .hop_limit = 1 } } };
	CHECK(!ibv_query_gid(context, 1, 1, &state.ah_attr.grh.dgid));
	CHECK(!ibv_modify_qp(queue, &state, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	state = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7 };
	CHECK(!ibv_modify_qp(queue, &state, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
	return domain;
}

/* Whether the device finds at `iova` what the CPU stores at `word`. It sends that to `inbox`. */
static inline bool arrives(struct ibv_mr *inbox, struct ibv_mr *mr, uint64_t iova, void *word)
{
	static uint64_t serial;
	struct ibv_sge out = { iova, 8, mr->lkey }, in = { (uintptr_t)inbox->addr, 8, inbox->lkey };
	struct ibv_send_wr send = { .sg_list = &out, .num_sge = 1, .opcode = IBV_WR_SEND,
				    .send_flags = IBV_SEND_SIGNALED }, *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &in, .num_sge = 1 }, *bad_receive;
	struct ibv_wc done;

	*(volatile uint64_t *)word = ++serial;
	CHECK(!ibv_post_recv(queue, &receive, &bad_receive) && !ibv_post_send(queue, &send, &bad_send));
	for (int count = 0; count < 2; count++) {
		while (!ibv_poll_cq(completions, 1, &done))
			sched_yield();
		CHECK(done.status == IBV_WC_SUCCESS);
	}
	return *(volatile uint64_t *)inbox->addr == serial;
}
