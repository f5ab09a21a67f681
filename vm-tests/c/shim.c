/* An ABI shim with handles of its own, over an Open MPI that it loads privately. Its main uses it. */
#include "check.h"
#include <dlfcn.h>

enum { INFO_NULL = 0x130, WORLD = 0x101 };
int MPI_Comm_spawn(char *command, char **argv, int count, long info, int root, long world, void *out, int *errors);
void *shim_symbol(const char *name);

#ifdef LIBRARY
void *shim_symbol(const char *name)
{
	return dlsym(dlopen("libmpi.so.40", RTLD_LAZY | RTLD_LOCAL), name);
}

int MPI_Comm_spawn(char *command, char **argv, int count, long info, int root, long world, void *out, int *errors)
{
	typeof(MPI_Comm_spawn) *real = shim_symbol("MPI_Comm_spawn");

	CHECK(info == INFO_NULL && world == WORLD);
	return real(command, argv, count, (long)shim_symbol("ompi_mpi_info_null"), root,
		    (long)shim_symbol("ompi_mpi_comm_world"), out, errors);
}
#else
int main(int argc, char **argv)
{
	int (*init)(void *, void *) = shim_symbol("MPI_Init"), (*finalize)(void) = shim_symbol("MPI_Finalize");
	void *workers;

	alarm(200);
	CHECK(!init(NULL, NULL));
	if (argc == 1)
		printf("spawned: %d\n", MPI_Comm_spawn(argv[0], (char *[]){ "worker", NULL }, 1, INFO_NULL, 0, WORLD,
						       &workers, NULL));
	fflush(stdout);
	return finalize();
}
#endif
