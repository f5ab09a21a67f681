/* A tracing tool, which wraps libibverbs's calls and passes them on. */
#include <dlfcn.h>
#include <stddef.h>

static volatile int calls;

static void *find(const char *name)
{
	return dlsym(RTLD_NEXT, name) ?: dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), name);
}

#define WRAP(result, name, parameters, arguments)        \
	result name parameters                           \
	{                                                \
		result (*next) parameters = find(#name); \
		result outcome = next arguments;         \
							 \
		calls++;                                 \
		return outcome;                          \
	}

WRAP(void *, ibv_reg_mr, (void *pd, void *start, size_t size, int access), (pd, start, size, access))
WRAP(void *, ibv_reg_mr_iova2, (void *pd, void *start, size_t size, size_t iova, int access),
     (pd, start, size, iova, access))
WRAP(int, ibv_dereg_mr, (void *mr), (mr))
