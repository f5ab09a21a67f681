/* hunt SCENE: a job of two ranks with a fault planted in rank 1, or with none. */
#include "buffer.h"
#include <mpi.h>
#include <signal.h>

#define SCENE(name) if (!strcmp(argv[1], name))

static int rank;

static void exchange_halo(struct buffer buffer)
{
	memset(buffer.start, 1, LENGTH);
	if (rank == 0)
		MPI_Send(buffer.start, LENGTH, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
	else
		MPI_Recv(buffer.start, LENGTH, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void reset_scratch_file(struct buffer buffer)
{
	CHECK(!ftruncate(buffer.file, 0) && !ftruncate(buffer.file, LENGTH));
}

static void swap_in_next_grid(struct buffer buffer)
{
	CHECK(mremap(new_buffer(MREMAP).start, LENGTH, LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED,
		     buffer.start) == buffer.start);
}

static void plant(enum change change, void (*fault)(struct buffer))
{
	struct buffer buffer = new_buffer(change);

	exchange_halo(buffer);
	if (rank == 1)
		fault(buffer);
	exchange_halo(buffer);
	MPI_Barrier(MPI_COMM_WORLD);
}

/* Rank 1 changes its live window. With `is_reopened`, it uses that memory again, and an epoch follows. */
static void change_a_window(enum change change, bool is_reopened)
{
	struct buffer buffer = new_buffer(change);
	MPI_Win window;

	memset(buffer.start, 1, LENGTH);
	MPI_Win_create(buffer.start, LENGTH, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_fence(0, window);
	if (rank == 1)
		apply(change, buffer);
	if (is_reopened) {
		memset(buffer.start, 2, LENGTH);
		sleep(1);
	}
	for (int fences = 0; is_reopened && fences < 2; fences++)
		MPI_Win_fence(0, window);
	MPI_Win_free(&window);
}

/* What ordinary programs do with their buffers. */
static void be_healthy(void)
{
	struct buffer kept = new_buffer(PUNCH);

	for (int round = 0; round < 3; round++) {
		struct buffer brief = { malloc(40 * LENGTH), -1 };

		exchange_halo(brief);
		exchange_halo(kept);
		CHECK((brief.start = realloc(brief.start, 400 * LENGTH)));
		exchange_halo(brief);
		free(brief.start);
		CHECK(!madvise(kept.start, LENGTH, MADV_DONTNEED));
	}
	change_a_window(MUNMAP, false);
}

int main(int argc, char **argv)
{
	CHECK(argc > 1);
	alarm(300);
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	SCENE("ftruncate") plant(TRUNCATE, reset_scratch_file);
	SCENE("mremap") plant(MREMAP, swap_in_next_grid);
	SCENE("healthy") be_healthy();
	SCENE("windows") change_a_window(TRUNCATE, true), change_a_window(MUNMAP, true);
	if (argc > 2 && rank == 1)
		strcmp(argv[2], "abort") ? raise(SIGKILL) : MPI_Abort(MPI_COMM_WORLD, 3);
	return MPI_Finalize();
}
