/*
 * The symbols that the libraries export. Each passes its arguments to the Rust function of the same
 * name, and adds its caller's address, which Rust has no way to read.
 *
 * Without PRELOAD this is libummunotify-fabric.so.
 */
#include <stddef.h>
#include <stdint.h>

#include "include/ummunotify-fabric.h"

#define LIST(...) __VA_ARGS__
#define CALLER __builtin_return_address(0)
#define INTERPOSE(result, name, parameters, arguments)                       \
	result ummunotify_rs_##name(LIST parameters, const void *caller);    \
	result name(LIST parameters)                                         \
	{                                                                    \
		return ummunotify_rs_##name(LIST arguments, CALLER);         \
	}

int ummunotify_rs_fabric_install(const void *caller);
int ummunotify_fabric_install(void)
{
	return ummunotify_rs_fabric_install(CALLER);
}

INTERPOSE(int, fi_fabric, (void *attr, void *out, void *context), (attr, out, context))
INTERPOSE(int, fi_open,
	  (uint32_t version, const char *name, void *attr, size_t size, uint64_t flags, void *out,
	   void *context),
	  (version, name, attr, size, flags, out, context))
INTERPOSE(void *, ibv_reg_mr, (void *pd, void *start, size_t size, int access),
	  (pd, start, size, access))
INTERPOSE(void *, ibv_reg_mr_iova2,
	  (void *pd, void *start, size_t size, uint64_t iova, unsigned int access),
	  (pd, start, size, iova, access))

#ifdef PRELOAD
INTERPOSE(int8_t, ucs_rcache_create, (const void *params, const char *name, void *stats, void *out),
	  (params, name, stats, out))
INTERPOSE(void, ucs_rcache_destroy, (void *rcache), (rcache))
/* It has six arguments up to UCX 1.16, and passing on a seventh does no harm. */
INTERPOSE(int8_t, ucs_rcache_get,
	  (void *rcache, void *start, size_t size, size_t a, size_t b, size_t c, size_t d),
	  (rcache, start, size, a, b, c, d))
INTERPOSE(void *, ucs_pgtable_lookup, (const void *table, size_t address), (table, address))
INTERPOSE(int, opal_init, (void *argc, void *argv), (argc, argv))
INTERPOSE(void *, mca_rcache_base_module_create, (const char *name, void *data, void *resources),
	  (name, data, resources))

void ummunotify_rs_start(void);
void ummunotify_rs_finish(void);

__attribute__((constructor)) static void start(void)
{
	ummunotify_rs_start();
}

__attribute__((destructor)) static void finish(void)
{
	ummunotify_rs_finish();
}
#endif
