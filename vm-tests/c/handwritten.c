/*
 * handwritten POST CHANGE: a hand-written transport, which sends one page of a registration to itself.
 * POST is send, recv, wr or list. Between two messages, CHANGE happens to that registration.
 */
#include "buffer.h"
#include "loopback.h"
#include <sys/wait.h>
#include <time.h>

#define IS(at, name) (!strcmp(argv[at], name))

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

/*
 * For the benchmarks: the least nanoseconds of a registration of `length` bytes and its release, or of a
 * post over them. With "intact", another page of that registration has been freed, and with "between" one on
 * each side. With "beside", a page of another registration has.
 */
static void time_it(struct ibv_pd *domain, const char *what, size_t length)
{
	char *start = map_at(NULL, length + 2 * PAGE) + PAGE, *other = map_at(NULL, PAGE);
	struct ibv_mr *mr = ibv_reg_mr(domain, start - PAGE, length + 2 * PAGE, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_sge piece = { (uintptr_t)start, length, mr->lkey };
	struct ibv_recv_wr receive = { .sg_list = &piece, .num_sge = 1 }, *bad;
	double least = 1e18;

	CHECK(ibv_reg_mr(domain, other, PAGE, IBV_ACCESS_LOCAL_WRITE));
	if (!strcmp(what, "intact") || !strcmp(what, "between"))
		CHECK(!munmap(start + length, PAGE));
	if (!strcmp(what, "between"))
		CHECK(!munmap(start - PAGE, PAGE));
	if (!strcmp(what, "beside"))
		CHECK(!munmap(other, PAGE));
	for (int round = 0; round < 30; round++) {
		double began = now();

		if (strcmp(what, "pin"))
			CHECK(!ibv_post_recv(queue, &receive, &bad));
		else
			CHECK(!ibv_dereg_mr(ibv_reg_mr(domain, start, length, IBV_ACCESS_LOCAL_WRITE)));
		began = now() - began;
		least = began < least ? began : least;
	}
	printf("%.0f\n", least);
}

int main(int argc, char **argv)
{
	CHECK(argc >= 3);
	alarm(100);
	struct ibv_pd *domain = connect_to_itself();
	bool is_private = IS(2, "mremap") || IS(2, "munmap") || IS(2, "discard") || IS(2, "free");
	struct buffer buffer = new_buffer(is_private ? MREMAP : PUNCH);
	struct ibv_mr *changing = ibv_reg_mr(domain, buffer.start, LENGTH, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_mr *steady = ibv_reg_mr(domain, new_buffer(MREMAP).start, LENGTH, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_mr *from = IS(1, "recv") ? steady : changing, *to = IS(1, "recv") ? changing : steady;

	if (IS(1, "time"))
		return time_it(domain, argv[2], atol(argv[3])), 0;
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
