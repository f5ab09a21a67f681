/*
 * Feeds ummunotify's release hooks to UCX's registration cache, as external events.
 *
 *   cc -D_GNU_SOURCE ucx.c $(pkg-config --cflags --libs ummunotify) -lucs -lucm
 *   ./a.out             every buffer is fresh
 *   ./a.out --without   UCX's own hooks miss both changes
 *
 * A pipe stands in for the NIC: like a registration, vmsplice() holds on to the page itself.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>
#include <ummunotify.h>
#include <unistd.h>

#define SIZE 4096
#define PROT (PROT_READ | PROT_WRITE)

struct region {
	ucs_rcache_region_t super;
	uint64_t watch;
	int pipe[2];
};

static ummunotify_hooks *hooks; /* null under --without */
static int registrations;

static void must(bool ok, const char *what)
{
	if (!ok) {
		fprintf(stderr, "%s: %s\n", what,
			*ummunotify_last_error() ? ummunotify_last_error() : strerror(errno));
		exit(1);
	}
}

static void on_release(const ummunotify_change *change, void *context)
{
	ucm_vm_munmap(change->address, change->length);
}

/* Step 1, before any cache exists: UCX leaves libc alone, and hears from us. */
static void connect_hooks(void)
{
	uint64_t subscriber;

	must(!ummunotify_hooks_create(&hooks) && !ummunotify_hooks_support(hooks), "hooks");
	must(!ummunotify_hooks_subscribe(hooks, on_release, NULL, &subscriber), "subscribe");
	ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
}

/* Step 2: watch before pinning. */
static ucs_status_t mem_reg(void *context, ucs_rcache_t *rcache, void *arg,
			    ucs_rcache_region_t *base, uint16_t flags)
{
	struct region *region = (struct region *)base;
	struct iovec pages = { (void *)base->super.start, base->super.end - base->super.start };

	if (hooks && ummunotify_hooks_watch(hooks, pages.iov_base, pages.iov_len, &region->watch))
		return UCS_ERR_NO_RESOURCE;
	must(!pipe(region->pipe) && vmsplice(region->pipe[1], &pages, 1, 0) > 0, "pin");
	registrations++;
	return UCS_OK;
}

static void mem_dereg(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *base)
{
	struct region *region = (struct region *)base;

	close(region->pipe[0]);
	close(region->pipe[1]);
	if (hooks)
		ummunotify_hooks_unwatch(hooks, region->watch);
}

/* Step 3: drain before each lookup. Returns the first byte, as the "NIC" sees it. */
static char send_from(ucs_rcache_t *rcache, char *buffer)
{
	ucs_rcache_region_t *base;
	int wire[2];
	char byte;

	must(!hooks || !ummunotify_hooks_drain(hooks), "drain");
	must(ucs_rcache_get(rcache, buffer, SIZE, SIZE, PROT, NULL, &base) == UCS_OK, "get");
	must(!pipe(wire) && tee(((struct region *)base)->pipe[0], wire[1], 1, 0) == 1 &&
		     read(wire[0], &byte, 1) == 1, "send");
	close(wire[0]);
	close(wire[1]);
	ucs_rcache_region_put(rcache, base);
	return byte;
}

static void merge(void *context, ucs_rcache_t *rcache, void *arg, ucs_rcache_region_t *base)
{
}

static void dump(void *context, ucs_rcache_t *rcache, ucs_rcache_region_t *base, char *text,
		 size_t size)
{
	memset(text, 0, size);
}

static void report(ucs_rcache_t *rcache, const char *change, char *buffer)
{
	buffer[0] = 'n';
	printf("%s: %s\n", change, send_from(rcache, buffer) == 'n' ? "fresh" : "stale");
}

int main(int argc, char **argv)
{
	static const ucs_rcache_ops_t ops = {
		.mem_reg = mem_reg, .mem_dereg = mem_dereg, .merge = merge, .dump_region = dump
	};
	const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS, file = memfd_create("buffer", 0);
	ucs_rcache_params_t params;
	ucs_rcache_t *rcache;
	char *private, *shared;

	if (argc < 2 || strcmp(argv[1], "--without"))
		connect_hooks();
	ucs_rcache_set_default_params(&params);
	params.region_struct_size = sizeof(struct region);
	params.ucm_events = UCM_EVENT_VM_UNMAPPED;
	params.ops = &ops;
	must(ucs_rcache_create(&params, "example", NULL, &rcache) == UCS_OK, "create the cache");

	private = mmap(NULL, SIZE, PROT, anonymous, -1, 0);
	shared = mmap(NULL, SIZE, PROT, MAP_SHARED, file, 0);
	must(private != MAP_FAILED && shared != MAP_FAILED && !ftruncate(file, SIZE), "map");
	private[0] = shared[0] = 'o';
	for (int round = 0; round < 3; round++)
		must(send_from(rcache, private) == 'o' && send_from(rcache, shared) == 'o', "send");
	printf("6 sends, %d registrations\n", registrations);

	syscall(SYS_munmap, private, SIZE);
	syscall(SYS_mmap, private, SIZE, PROT, anonymous | MAP_FIXED, -1, 0);
	report(rcache, "raw munmap", private);
	must(!fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, SIZE), "punch");
	report(rcache, "hole punch", shared);

	ucs_rcache_destroy(rcache);
	ummunotify_hooks_destroy(hooks);
	return 0;
}
