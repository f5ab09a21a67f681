/* A libfabric provider in a library of its own. It reads the monitor of its cache, and opens a fabric. */
#include <rdma/providers/fi_prov.h>
#include <stdio.h>

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context)
{
	static struct fid_fabric fabric;

	(void)attr, (void)context;
	*out = &fabric;
	return 0;
}

FI_EXT_INI
{
	static struct fi_provider provider = {
		.version = 1,
		.fi_version = FI_VERSION(1, 18),
		.name = "mock",
		.fabric = open_fabric,
	};
	char *monitor = "its default";

	fi_param_get_str(NULL, "mr_cache_monitor", &monitor);
	printf("the provider's monitor is %s\n", monitor);
	return &provider;
}
