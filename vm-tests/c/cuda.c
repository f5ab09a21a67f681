/*
 * A stand-in for libcuda.so.1, with one GPU. An allocation is a reservation that the CPU cannot touch, with
 * an id that no other gets. The next allocation reuses a freed address, and the page tables never change.
 * Real pages stand behind it, which libibverbs pins in its place.
 */
#include "cuda.h"
#include "check.h"
#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

#define SLOT (2ul << 20)
#define SLOTS 256
enum { INVALID_VALUE = 1, NOT_SUPPORTED = 801 };
enum kind { PLAIN, MANAGED, POOLED };

static char *arena;
static struct allocation {
	char *pages;
	size_t length;
	uint64_t id;
	enum kind kind;
} allocations[SLOTS];
int gpu_registrations, gpu_queries;

static struct allocation *find(const void *address)
{
	size_t offset = (uintptr_t)address - (uintptr_t)arena;

	if (!arena || offset >= SLOTS * SLOT || offset % SLOT >= allocations[offset / SLOT].length)
		return NULL;
	return &allocations[offset / SLOT];
}

static char *start_of(struct allocation *it)
{
	return arena + (it - allocations) * SLOT;
}

char *gpu_pages(const void *address)
{
	struct allocation *it = find(address);

	return it ? it->pages + ((char *)address - start_of(it)) : (char *)address;
}

/* The old pages stay mapped, so that nothing can learn of the change from them. */
void gpu_remap(char *start)
{
	find(start)->pages = map_at(NULL, SLOT);
}

static int allocate(char **start, size_t length, enum kind kind)
{
	static uint64_t last_id;
	struct allocation *it = allocations;

	if (!arena)
		arena = mmap(NULL, SLOTS * SLOT, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	while (it->length)
		it++;
	CHECK(length <= SLOT && it < allocations + SLOTS - 1);
	*it = (struct allocation){ map_at(NULL, SLOT), length, ++last_id, kind };
	*start = start_of(it);
	return 0;
}

int cuMemAlloc_v2(char **start, size_t length) { return allocate(start, length, PLAIN); }
int cuMemAllocManaged(char **start, size_t length, unsigned int flags) { return allocate(start, length, MANAGED); }
int cuMemAllocAsync(char **start, size_t length, void *stream) { return allocate(start, length, POOLED); }

int cuMemFree_v2(char *start)
{
	CHECK(find(start));
	find(start)->length = 0;
	return 0;
}

int cuMemcpyAsync(void *to, const void *from, size_t length, void *stream)
{
	memcpy(gpu_pages(to), gpu_pages(from), length);
	return 0;
}

static void describe(struct allocation *it, int attribute, void *value)
{
	switch (attribute) {
	case 1: /* The context. */
		*(void **)value = it ? arena : NULL;
		break;
	case 2: /* The type of memory. */
		*(int *)value = it ? 2 : 0;
		break;
	case 7:
		*(uint64_t *)value = it ? it->id : 0;
		break;
	case 8:
		*(int *)value = it && it->kind == MANAGED;
		break;
	case 10: /* Whether the older IPC works. */
		*(int *)value = it && it->kind == PLAIN;
		break;
	case 11:
		*(char **)value = it ? start_of(it) : NULL;
		break;
	case 12:
		*(size_t *)value = it ? it->length : 0;
		break;
	case 17: /* The pool. */
		*(void **)value = it && it->kind == POOLED ? arena : NULL;
		break;
	default:
		*(int *)value = 0;
	}
}

int cuPointerGetAttribute(void *value, int attribute, char *address)
{
	struct allocation *it = find(address);

	gpu_queries++;
	if (!it)
		return INVALID_VALUE;
	describe(it, attribute, value);
	return 0;
}

int cuPointerGetAttributes(unsigned int count, int *attributes, void **values, char *address)
{
	for (unsigned int at = 0; at < count; at++)
		describe(find(address), attributes[at], values[at]);
	return 0;
}

int cuMemGetAddressRange_v2(char **start, size_t *length, char *address)
{
	if (start)
		describe(find(address), 11, start);
	if (length)
		describe(find(address), 12, length);
	return find(address) ? 0 : INVALID_VALUE;
}

/* Every driver of libibverbs's pins through this. */
typedef uintptr_t word;
int ibv_cmd_reg_mr(word pd, char *start, word length, word iova, word access, word mr, word a, word b, word c, word d)
{
	typeof(ibv_cmd_reg_mr) *real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), "ibv_cmd_reg_mr");

	gpu_registrations += find(start) != NULL;
	return real(pd, gpu_pages(start), length, iova, access, mr, a, b, c, d);
}

/* UCX needs the rest. */
#define GIVES(name, type, value) int name(type *out) { return *out = value, 0; }
GIVES(cuCtxGetCurrent, void *, allocations)
GIVES(cuDevicePrimaryCtxRetain, void *, allocations) GIVES(cuEventCreate, void *, allocations)
GIVES(cuStreamCreate, void *, allocations) GIVES(cuCtxGetDevice, int, 0) GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 0) GIVES(cuDeviceGetCount, int, 1) GIVES(cuDeviceGetName, char, 0)
GIVES(cuDeviceTotalMem_v2, size_t, SLOTS * SLOT)
int cuCtxGetId(void *context, uint64_t *id) { return *id = 1, 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active) { return *flags = 0, *is_active = 1, 0; }
int cuGetErrorString(int error, const char **text) { return *text = "the stand-in lacks it", 0; }

#define RETURNS(name, status) int name(void) { return status; }
#define SUCCEEDS(name) RETURNS(name, 0)
#define LACKS(name) RETURNS(name, NOT_SUPPORTED)
SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuInit) SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuPointerSetAttribute) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuDeviceGetUuid_v2)
SUCCEEDS(cuCtxPopCurrent_v2)
LACKS(cuGetProcAddress_v2) LACKS(cuIpcCloseMemHandle) LACKS(cuIpcGetMemHandle) LACKS(cuIpcOpenMemHandle_v2)
LACKS(cuMemAddressFree) LACKS(cuMemAddressReserve) LACKS(cuMemCreate) LACKS(cuMemExportToShareableHandle)
LACKS(cuMemGetAllocationGranularity) LACKS(cuMemGetAllocationPropertiesFromHandle) LACKS(cuMemMap)
LACKS(cuMemImportFromShareableHandle) LACKS(cuMemPoolDestroy) LACKS(cuMemPoolExportPointer) LACKS(cuMemRelease)
LACKS(cuMemPoolExportToShareableHandle) LACKS(cuMemPoolImportFromShareableHandle) LACKS(cuMemPoolImportPointer)
LACKS(cuMemPoolSetAccess) LACKS(cuMemRangeGetAttribute) LACKS(cuMemRetainAllocationHandle) LACKS(cuMemSetAccess)
LACKS(cuMemUnmap) LACKS(cuMemcpyDtoDAsync_v2) LACKS(cuMemcpyHtoD_v2) LACKS(cuStreamAddCallback)
LACKS(nvmlErrorString) LACKS(cudaGetSymbolSize)
