/*
 * stranger POST CHANGE: a hand-written transport, which sends one page of a registration to itself.
 * POST is send, recv, wr or list. Between two messages, CHANGE happens to that registration.
 */
#include "buffer.h"
#include <infiniband/verbs.h>
#include <sys/wait.h>
#include <time.h>

#define IS(at, name) (!strcmp(argv[at], name))

static struct ibv_qp *queue;
static struct ibv_cq *completions;

static struct ibv_pd *connect_to_itself(void)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *domain = ibv_alloc_pd(context);
	struct ibv_qp_attr state = { .qp_state = IBV_QPS_INIT, .port_num = 1 };

	completions = ibv_create_cq(context, 16, NULL, NULL, 0);
	CHECK((queue = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.send_cq = completions, .recv_cq = completions, .cap = { 8, 8, 1, 1, 0 },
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

static void send_page(const char *post, struct ibv_mr *from, struct ibv_mr *to, char byte)
{
	struct ibv_sge out = { (uintptr_t)from->addr, PAGE, from->lkey }, in = { (uintptr_t)to->addr, PAGE, to->lkey };
	struct ibv_send_wr send = { .sg_list = &out, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &in, .num_sge = 1 }, *bad_receive;
	struct ibv_wc done;

	memset(from->addr, byte, PAGE);
	CHECK(!ibv_post_recv(queue, &receive, &bad_receive));
	if (!strcmp(post, "wr") || !strcmp(post, "list")) {
		struct ibv_qp_ex *extended = ibv_qp_to_qp_ex(queue);

		ibv_wr_start(extended);
		ibv_wr_send(extended);
		if (post[0] == 'w')
			ibv_wr_set_sge(extended, out.lkey, out.addr, out.length);
		else
			ibv_wr_set_sge_list(extended, 1, &out);
		CHECK(!ibv_wr_complete(extended));
	} else {
		CHECK(!ibv_post_send(queue, &send, &bad_send));
	}
	while (!ibv_poll_cq(completions, 1, &done))
		usleep(1000);
	CHECK(done.status == IBV_WC_SUCCESS);
	puts(*(char *)to->addr == byte ? "right" : "WRONG");
	fflush(stdout);
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

/* For the benchmarks: the least nanoseconds of a post that the driver refuses, or of a registration. */
static void time_it(struct ibv_mr *mr, bool is_a_post)
{
	struct ibv_recv_wr *bad;
	double least = 1e18;

	for (int round = 0, count = is_a_post ? 1000 : 1; round < 30; round++) {
		double began = now();

		for (int i = 0; i < count; i++)
			if (is_a_post)
				ibv_post_recv(queue, NULL, &bad);
			else
				ibv_dereg_mr(ibv_reg_mr(mr->pd, mr->addr, LENGTH, IBV_ACCESS_LOCAL_WRITE));
		began = (now() - began) / count;
		least = began < least ? began : least;
	}
	printf("%.0f\n", least);
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	alarm(100);
	struct ibv_pd *domain = connect_to_itself();
	bool is_private = IS(2, "mremap") || IS(2, "munmap") || IS(2, "discard") || IS(2, "free");
	struct buffer buffer = new_buffer(is_private ? MREMAP : PUNCH);
	struct ibv_mr *changing = ibv_reg_mr(domain, buffer.start, LENGTH, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_mr *steady = ibv_reg_mr(domain, new_buffer(MREMAP).start, LENGTH, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_mr *from = IS(1, "recv") ? steady : changing, *to = IS(1, "recv") ? changing : steady;

	if (IS(1, "time"))
		return time_it(steady, IS(2, "post")), 0;
	send_page(argv[1], from, to, 1);
	if (IS(2, "mremap") || IS(2, "truncate"))
		apply(IS(2, "mremap") ? MREMAP : TRUNCATE, buffer);
	if (IS(2, "munmap") || IS(2, "free"))
		apply(MUNMAP, buffer);
	if (IS(2, "discard") || IS(2, "harmless"))
		CHECK(!madvise(buffer.start, LENGTH, MADV_DONTNEED));
	if (IS(2, "harmless"))
		CHECK(mmap(buffer.start, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, buffer.file, 0) == buffer.start);
	if (IS(2, "elsewhere"))
		CHECK(!fallocate(buffer.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, PAGE, PAGE));
	if (IS(2, "child") && (fork() ? wait(NULL) < 0 : (apply(PUNCH, buffer), _exit(0), 0)))
		return 1;
	if (IS(2, "free")) {
		memset(buffer.start, 1, LENGTH);
		send_page(argv[1], steady, steady, 2);
	} else {
		send_page(argv[1], from, to, 2);
		send_page(argv[1], from, to, 3);
	}
	return ibv_dereg_mr(changing);
}
