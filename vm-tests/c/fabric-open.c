/* fabric-open PROVIDER [closed]: opens a fabric of that provider, and no domain. */
#include "check.h"
#include <dlfcn.h>
#include <rdma/fi_ext.h>
#include <string.h>

/* It runs after the preload's own handler. libfabric takes only one import at a time. */
static void try_another_import(void)
{
	static struct fi_ops_mem_monitor ops = { .size = sizeof(ops) };
	static struct fid_mem_monitor monitor = { .fid.fclass = FI_CLASS_MEM_MONITOR, .export_ops = &ops };
	typeof(fi_open) *real_open = dlsym(dlopen("libfabric.so.1", RTLD_LAZY), "fi_open");
	struct fid *cache;

	if (!real_open(FI_VERSION(1, 13), "mr_cache", NULL, 0, 0, &cache, NULL) &&
	    !fi_import_fid(cache, &monitor.fid, 0) && !fi_close(&monitor.fid))
		puts("the import was closed");
}

int main(int argc, char **argv)
{
	struct fi_fabric_attr mock = { .name = "mock", .prov_name = "mock" }, *attr = &mock;
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;

	CHECK(argc < 3 || !atexit(try_another_import));
	if (strcmp(argv[1], "mock")) {
		hints->fabric_attr->prov_name = argv[1];
		hints->mode = ~0ull;
		hints->domain_attr->mr_mode = ~3;
		CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
		attr = info->fabric_attr;
	}
	CHECK(!fi_fabric(attr, &fabric, NULL));
	CHECK(attr == &mock || !fi_close(&fabric->fid));
	return 0;
}
