/* pinner WAY: pins memory itself, as a transport does that we have never heard of. */
#include "check.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/io_uring.h>
#include <string.h>
#include <sys/uio.h>
#include <ummunotify-fabric.h>

#define WAY(name) if (!strcmp(argv[1], name))

static void pin_through_io_uring(char *page)
{
	int ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){ 0 });

	CHECK(!syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &(struct iovec){ page, PAGE }, 1));
}

int main(int argc, char **argv)
{
	CHECK(argc > 1);
	/* It asks for a monitor in a libfabric that is not loaded. */
	WAY("install") return ummunotify_fabric_install() != -ENOSYS;

	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_pd *domain = ibv_alloc_pd(ibv_open_device(devices[0]));
	char *page = map_at(NULL, PAGE);
	typeof(ibv_reg_mr_iova2) *found = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), "ibv_reg_mr_iova2");

	/* With a second argument, it keeps its data in a file that has taken standard error's place. */
	CHECK(argc < 3 || (!close(2) && open(argv[2], O_WRONLY | O_CREAT | O_TRUNC, 0666) == 2));
	/* Looking at a stack's switch does not make it that stack. */
	CHECK(getenv("FI_MR_CACHE_MAX_COUNT") != page);
	WAY("plain") {
		CHECK(!ibv_dereg_mr(ibv_reg_mr(domain, page, PAGE, IBV_ACCESS_LOCAL_WRITE)));
		CHECK(!ibv_reg_mr(domain, (void *)PAGE, PAGE, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	}
	WAY("iova") CHECK(!ibv_dereg_mr((ibv_reg_mr_iova)(domain, page, PAGE, 0, 0)));
	WAY("dlsym") CHECK(!ibv_dereg_mr(found(domain, page, PAGE, (uintptr_t)page, 0)));
	WAY("io_uring") pin_through_io_uring(page);
	puts("done");
	return 0;
}
