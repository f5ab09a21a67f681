/* Pins through libibverbs itself, as a program does that has a transport linked in statically. */
#include "check.h"
#include <infiniband/verbs.h>
#include <ummunotify-fabric.h>

/* With an argument, it asks for a monitor in a libfabric that is not loaded instead. */
int main(int argc, char **argv)
{
	(void)argv;
	if (argc > 1)
		return ummunotify_fabric_install() != -ENOSYS;

	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_pd *domain = ibv_alloc_pd(ibv_open_device(devices[0]));

	CHECK(ibv_reg_mr(domain, map_at(NULL, PAGE), PAGE, IBV_ACCESS_LOCAL_WRITE));
	CHECK(!ibv_reg_mr(domain, (void *)PAGE, PAGE, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	puts("pinned");
	return 0;
}
