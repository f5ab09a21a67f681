/*
 * A preload that goes behind ours. It replaces a buffer's pages once they have been pinned, and
 * before libfabric can subscribe to them, as another thread might.
 */
#include "check.h"
#include <dlfcn.h>
#include <fcntl.h>

/* The program sets these. */
void *window_address;
int window_file;

void *ibv_reg_mr(void *domain, void *address, size_t length, int access)
{
	void *(*real)(void *, void *, size_t, int) = dlvsym(RTLD_NEXT, "ibv_reg_mr", "IBVERBS_1.1");
	void *region = real(domain, address, length, access);

	if (address == window_address) {
		window_address = NULL;
		CHECK(!fallocate(window_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, length));
	}
	return region;
}
