/*
 * An ordinary MPI program for two ranks. Between two messages that have finished, one rank gives
 * its buffer new pages. Rank 1 checks the bytes. Each argument names a scene.
 */
#include "buffer.h"
#include <mpi.h>
#include <pthread.h>

#define THREAD_ROUNDS 6

static const char *const SIDES[] = { "sender", "receiver" };
static int rank;

/* Each returns whether rank 1 got `byte`, and true on rank 0. */
typedef bool transfer(char *start, char byte, int tag);

static bool two_sided(char *start, char byte, int tag)
{
	memset(start, rank == 0 ? byte : 0, LENGTH);
	if (rank == 0)
		MPI_Send(start, LENGTH, MPI_CHAR, 1, tag, MPI_COMM_WORLD);
	else
		MPI_Recv(start, LENGTH, MPI_CHAR, 0, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	return is_all(start, byte);
}

static bool one_sided(char *start, char byte, int tag)
{
	MPI_Win window;

	(void)tag;
	memset(start, rank == 0 ? byte : 0, LENGTH);
	MPI_Win_create(start, rank == 0 ? 0 : LENGTH, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_fence(0, window);
	if (rank == 0)
		MPI_Put(start, LENGTH, MPI_CHAR, 1, 0, LENGTH, MPI_CHAR, window);
	MPI_Win_fence(0, window);
	MPI_Win_free(&window);
	return is_all(start, byte);
}

static void on_each_side(const char *scene, transfer *move, enum change first, enum change end)
{
	for (int side = 0; side < 2; side++) {
		int wrong = 0;

		for (enum change change = first; change < end; change++) {
			struct buffer buffer = new_buffer(change);

			CHECK(move(buffer.start, 1, 0) && move(buffer.start, 1, 0));
			if (rank == side)
				apply(change, buffer);
			wrong += !move(buffer.start, 2, 0);
		}
		if (rank == 1)
			print_result(scene, SIDES[side], wrong, end - first);
	}
}

static void *churn(void *side)
{
	struct buffer buffer = new_buffer(PUNCH);
	long wrong = 0;

	for (int round = 1; round <= THREAD_ROUNDS; round++) {
		wrong += !two_sided(buffer.start, round, (long)side);
		if (rank == (long)side)
			apply(PUNCH, buffer);
	}
	return (void *)wrong;
}

/* One thread's buffer changes at the sender, while the other's changes at the receiver. */
static void threads(void)
{
	pthread_t thread[2];
	void *wrong;

	for (long side = 0; side < 2; side++)
		CHECK(!pthread_create(&thread[side], NULL, churn, (void *)side));
	for (int side = 0; side < 2; side++) {
		CHECK(!pthread_join(thread[side], &wrong));
		if (rank == 1)
			print_result("threads", SIDES[side], (long)wrong, THREAD_ROUNDS);
	}
}

/* An event comes for a buffer that is being sent, and then another lookup. No byte changes. */
static void in_use(void)
{
	struct buffer buffer = new_buffer(PUNCH), other = new_buffer(MREMAP);
	MPI_Request request;

	memset(buffer.start, rank == 0 ? 7 : 0, LENGTH);
	if (rank == 0) {
		MPI_Isend(buffer.start, LENGTH, MPI_CHAR, 1, 1, MPI_COMM_WORLD, &request);
		CHECK(!syscall(SYS_madvise, buffer.start, LENGTH, MADV_DONTNEED));
	}
	CHECK(two_sided(other.start, 1, 0));
	if (rank == 1)
		MPI_Irecv(buffer.start, LENGTH, MPI_CHAR, 0, 1, MPI_COMM_WORLD, &request);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	CHECK(is_all(buffer.start, 7) && two_sided(buffer.start, 8, 0));
}

/* The pin breaks copy-on-write, which fires our watch, though the program has changed nothing. */
static void only_read(void)
{
	char *zeros = new_buffer(MREMAP).start;

	CHECK(is_all(zeros, 0));
	for (int round = 0; round < 2; round++)
		if (rank == 0)
			MPI_Send(zeros, LENGTH, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
		else
			MPI_Recv(zeros, LENGTH, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* This rank starts two more, which run the scene "two-sided" between themselves. */
static void spawn(char *program, bool is_multiple)
{
	char *scene[] = { "two-sided", NULL };
	MPI_Comm workers;

	if (is_multiple)
		MPI_Comm_spawn_multiple(2, (char *[]){ program, program }, (char **[]){ scene, scene },
					(int[]){ 1, 1 }, (MPI_Info[]){ MPI_INFO_NULL, MPI_INFO_NULL }, 0,
					MPI_COMM_WORLD, &workers, MPI_ERRCODES_IGNORE);
	else
		MPI_Comm_spawn(program, scene, 2, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &workers,
			       MPI_ERRCODES_IGNORE);
	MPI_Barrier(workers);
}

#if defined(MPICH) && !defined(I_MPI_VERSION)
static void tell_the_launcher(const char *line)
{
	int launcher = atoi(getenv("PMI_FD"));
	char reply[256];

	CHECK(write(launcher, line, strlen(line)) > 0 && read(launcher, reply, sizeof(reply)) > 0);
}

/* Over Soft-RoCE on a busy machine, MPICH's MPI_Finalize sometimes never returns. */
static int finalize(void)
{
	MPI_Barrier(MPI_COMM_WORLD);
	tell_the_launcher("cmd=barrier_in\n");
	tell_the_launcher("cmd=finalize\n");
	return 0;
}
#else
#define finalize MPI_Finalize
#endif

int main(int argc, char **argv)
{
	int wanted = strcmp(argv[argc - 1], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, given;
	MPI_Comm parent;

	alarm(300);
	MPI_Init_thread(&argc, &argv, wanted, &given);
	CHECK(given >= wanted);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int i = 1; i < argc; i++) {
		if (!strcmp(argv[i], "two-sided"))
			on_each_side(argv[i], two_sided, MREMAP, UNSEEN_CHANGES);
		else if (!strcmp(argv[i], "one-sided"))
			on_each_side(argv[i], one_sided, MREMAP, TRUNCATE);
		else if (!strcmp(argv[i], "munmap"))
			on_each_side(argv[i], two_sided, MUNMAP, MUNMAP + 1);
		else if (!strcmp(argv[i], "in-use"))
			in_use();
		else if (!strcmp(argv[i], "only-read"))
			only_read();
		else if (!strcmp(argv[i], "threads"))
			threads();
		else if (!strcmp(argv[i], "spawn") || !strcmp(argv[i], "spawn-multiple"))
			spawn(argv[0], argv[i][5]);
		else
			CHECK(!"a known scene");
	}
	MPI_Comm_get_parent(&parent);
	if (parent != MPI_COMM_NULL)
		MPI_Barrier(parent);
	return finalize();
}
