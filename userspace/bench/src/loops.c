/*
 * loops bandwidth|allreduce BYTES: a job of two ranks in the style of the OSU benchmarks, but with
 * malloc and free between its messages. Rank 0 prints the nanoseconds of its least round.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WINDOW 4

static void stream(char *buffer, int bytes, int rank)
{
	MPI_Request requests[WINDOW];

	for (int at = 0; at < WINDOW; at++)
		if (rank == 0)
			MPI_Isend(buffer, bytes, MPI_CHAR, 1, 0, MPI_COMM_WORLD, &requests[at]);
		else
			MPI_Irecv(buffer, bytes, MPI_CHAR, 0, 0, MPI_COMM_WORLD, &requests[at]);
	MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
}

int main(int argc, char **argv)
{
	int rank, bytes = argc == 3 ? atoi(argv[2]) : 0;
	double least = 1e9;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int round = 0; bytes && round < 20; round++) {
		double began = MPI_Wtime(), took;
		char *buffer = memset(malloc(bytes), 0, bytes);

		if (!strcmp(argv[1], "bandwidth"))
			stream(buffer, bytes, rank);
		else
			MPI_Allreduce(MPI_IN_PLACE, buffer, bytes / sizeof(int), MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		free(buffer);
		MPI_Barrier(MPI_COMM_WORLD);
		took = MPI_Wtime() - began;
		least = took < least ? took : least;
	}
	if (rank == 0)
		printf("%.0f\n", least * 1e9);
	return MPI_Finalize();
}
