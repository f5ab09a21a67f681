/* A queue on Soft-RoCE that is connected to itself. */
#pragma once

#include "check.h"
#include <infiniband/verbs.h>

static struct ibv_qp *queue;
static struct ibv_cq *completions;

static struct ibv_pd *connect_to_itself(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *domain = ibv_alloc_pd(context);
	struct ibv_qp_attr state = { .qp_state = IBV_QPS_INIT, .port_num = 1 };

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
