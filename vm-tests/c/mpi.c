/* Rank 0 sends large messages from a buffer whose pages it keeps replacing. Rank 1 checks them. */
#include "check.h"
#include <mpi.h>
#include <string.h>

#define LENGTH (1 << 20)
#define MESSAGES 4

int main(int argc, char **argv)
{
	char *buffer = map_at(NULL, LENGTH);
	int rank, right = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	for (int message = 1; message <= MESSAGES; message++) {
		if (rank == 0) {
			replace_raw(buffer, LENGTH);
			memset(buffer, message, LENGTH);
			MPI_Send(buffer, LENGTH, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
		} else {
			MPI_Recv(buffer, LENGTH, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			right += buffer[0] == message && !memcmp(buffer, buffer + 1, LENGTH - 1);
		}
	}
	if (rank == 1)
		printf("%d of %d messages were right\n", right, MESSAGES);
	return MPI_Finalize();
}
