/*
 * An ordinary libfabric program. It reads its own buffers back through their registrations, by
 * RDMA, and prints whether it got the bytes that the CPU sees. Each argument names a scene.
 */
#include "check.h"
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <string.h>
#include <sys/wait.h>
#ifdef LINKED
#include <ummunotify-fabric.h>
#endif

struct domain {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_ep *endpoint;
	struct fid_cq *queue;
	fi_addr_t self;
	char *inbox;
	struct fid_mr *inbox_mr;
};

static struct fid_mr *reg(struct domain *d, void *address, size_t length)
{
	struct fid_mr *mr;

	CHECK(!fi_mr_reg(d->domain, address, length, FI_READ | FI_REMOTE_READ, 0, 0, 0, &mr, NULL));
	return mr;
}

static struct domain open_domain(void)
{
	struct fi_cq_attr queue_attr = { .format = FI_CQ_FORMAT_CONTEXT };
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fi_info *hints = fi_allocinfo(), *info;
	char name[64];
	size_t name_length = sizeof(name);
	struct fid_fabric *fabric;
	struct fid_av *av;
	struct domain d;

	hints->fabric_attr->prov_name = strdup("verbs;ofi_rxm");
	hints->ep_attr->type = FI_EP_RDM;
	hints->caps = FI_RMA;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	CHECK(!fi_getinfo(FI_VERSION(1, 17), "192.0.2.1", NULL, FI_SOURCE, hints, &info));
	CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(!fi_domain(fabric, info, &d.domain, NULL));
	CHECK(!fi_av_open(d.domain, &av_attr, &av, NULL));
	CHECK(!fi_cq_open(d.domain, &queue_attr, &d.queue, NULL));
	CHECK(!fi_endpoint(d.domain, info, &d.endpoint, NULL));
	CHECK(!fi_ep_bind(d.endpoint, &av->fid, 0));
	CHECK(!fi_ep_bind(d.endpoint, &d.queue->fid, FI_TRANSMIT | FI_RECV));
	CHECK(!fi_enable(d.endpoint) && !fi_getname(&d.endpoint->fid, name, &name_length));
	CHECK(fi_av_insert(av, name, 1, &d.self, 0, NULL) == 1);
	d.info = info;
	d.fabric = fabric;
	d.inbox = map_at(NULL, PAGE);
	d.inbox_mr = reg(&d, d.inbox, PAGE);
	return d;
}

/* Stores a new byte, and returns whether a lookup's registration shows it. */
static bool is_fresh(struct domain *d, char *buffer)
{
	static char byte;
	struct fi_cq_entry done;
	struct fid_mr *mr;
	ssize_t status;

	buffer[0] = ++byte;
	mr = reg(d, buffer, PAGE);
	while ((status = fi_read(d->endpoint, d->inbox, 1, fi_mr_desc(d->inbox_mr), d->self,
				 (uintptr_t)buffer, fi_mr_key(mr), NULL)) == -FI_EAGAIN)
		fi_cq_read(d->queue, NULL, 0);
	CHECK(status == 0);
	while ((status = fi_cq_read(d->queue, &done, 1)) == -FI_EAGAIN)
		;
	CHECK(status == 1 && !fi_close(&mr->fid));
	return d->inbox[0] == byte;
}

static uint64_t key_of(struct domain *d, char *buffer, size_t length)
{
	struct fid_mr *mr = reg(d, buffer, length);
	uint64_t key = fi_mr_key(mr);

	CHECK(!fi_close(&mr->fid));
	return key;
}

/* Soft-RoCE gives each registration a new key. */
static bool is_cached(struct domain *d, char *buffer)
{
	uint64_t key = key_of(d, buffer, PAGE);

	return key_of(d, buffer, PAGE) == key;
}

static long pinned_kib(void)
{
	char text[4096] = "";
	int fd = open("/proc/self/status", O_RDONLY);

	CHECK(read(fd, text, sizeof(text) - 1) > 0 && !close(fd));
	return atol(strstr(text, "VmPin:") + 6);
}

static char *map_new_file(int *file)
{
	*file = memfd_create("buffer", 0);
	CHECK(!ftruncate(*file, PAGE));
	return mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, *file, 0);
}

static void changes(struct domain *d)
{
	int file;
	char *private = map_at(NULL, PAGE), *shared = map_new_file(&file);

	CHECK(is_fresh(d, private) && is_fresh(d, shared));
	puts(is_cached(d, private) && is_cached(d, shared) ? "cached" : "uncached");
	CHECK(!syscall(SYS_munmap, private, PAGE));
	replace_raw(private, PAGE);
	printf("raw munmap: %s\n", is_fresh(d, private) ? "fresh" : "stale");
	CHECK(!fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PAGE));
	printf("hole punch: %s\n", is_fresh(d, shared) ? "fresh" : "stale");
}

static void two_domains(struct domain *first)
{
	struct domain both[2] = { *first, open_domain() };
	char *buffer = map_at(NULL, PAGE);

	for (int round = 0; round < 20; round++) {
		CHECK(is_fresh(&both[round % 2], buffer) && is_fresh(&both[1 - round % 2], buffer));
		CHECK(is_cached(&both[0], buffer) && is_cached(&both[1], buffer));
		replace_raw(buffer, PAGE);
	}
	puts("two domains: fresh and cached");
}

static struct domain domains_at_exit[2];

/* It runs after the preload's own handler. */
static void use_at_exit(void)
{
	char *buffer = map_at(NULL, PAGE);
	int wrong = 0;

	for (int round = 0; round < 20; round++) {
		wrong += !is_fresh(&domains_at_exit[0], buffer) + !is_fresh(&domains_at_exit[1], buffer);
		CHECK(!munmap(buffer, PAGE));
		map_at(buffer, PAGE);
	}
	printf("at exit: %d wrong\n", wrong);
}

/* Transfers from one buffer overlap, as in a bandwidth test. */
static void overlaps(struct domain *d)
{
	char *buffer = map_at(NULL, PAGE);
	uint64_t sums[3] = { 0 };
	struct fid_mr *all[8];

	for (int round = 0; round < 3; round++) {
		for (int i = 0; i < 8; i++)
			sums[round] += fi_mr_key(all[i] = reg(d, buffer, PAGE));
		for (int i = 0; i < 8; i++)
			CHECK(!fi_close(&all[i]->fid));
		if (round == 1)
			replace_raw(buffer, PAGE);
	}
	printf("overlaps: %s, and %s after a change\n", sums[0] == sums[1] ? "the same keys" : "new keys",
	       sums[1] == sums[2] ? "the same keys" : "new keys");
}

/* Under a memlock limit of 8 MiB, these fit only one at a time. */
static void crowds(struct domain *d)
{
	const size_t length = 2 << 20;
	char *buffer = map_at(NULL, length);
	struct fid_mr *held = reg(d, buffer, length), *duplicate = reg(d, buffer, length);

	CHECK(!fi_close(&duplicate->fid));
	key_of(d, map_at(NULL, 2 * length), 2 * length);
	CHECK(!fi_close(&held->fid));
	puts("crowds: every pin fitted");
}

static void pins(struct domain *d)
{
	const size_t length = 8 << 20;
	char *other = map_at(NULL, PAGE), *buffer = map_at(NULL, length);
	long baseline;

	key_of(d, other, PAGE);
	baseline = pinned_kib();
	key_of(d, buffer, length);
	CHECK(pinned_kib() >= baseline + (long)length / 1024);
	CHECK(!syscall(SYS_munmap, buffer, length));
	/* Whatever the monitor, libfabric deregisters at the domain's next lookup, of any range. */
	while (pinned_kib() > baseline) {
		usleep(1000);
		key_of(d, other, PAGE);
	}
	puts("pins: back to the baseline");
}

/* It needs the stand-in for CUDA. The program does not say that the memory is a GPU's. */
static void gpu(struct domain *d)
{
	int (*allocate)(char **, size_t) = dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
	int (*release)(char *) = dlsym(RTLD_DEFAULT, "cuMemFree_v2");
	uint64_t keys[3];
	char *start;

	CHECK(!allocate(&start, PAGE));
	keys[0] = key_of(d, start, PAGE), keys[1] = key_of(d, start, PAGE);
	CHECK(!release(start) && !allocate(&start, PAGE));
	keys[2] = key_of(d, start, PAGE);
	printf("gpu: %s, %s\n", keys[0] == keys[1] ? "cached" : "uncached", keys[1] == keys[2] ? "stale" : "fresh");
}

/* The program keeps a registration, whose key a peer could use, while its file is truncated. */
static void held(struct domain *d)
{
	int file;
	char *buffer = map_new_file(&file);

	reg(d, buffer, PAGE);
	CHECK(!ftruncate(file, 0) && !ftruncate(file, PAGE));
	for (int round = 0; round < 3; round++)
		key_of(d, map_at(NULL, PAGE), PAGE);
}

/* It needs libwindow.so. */
static void window(struct domain *d)
{
	char *buffer = map_new_file(dlsym(RTLD_DEFAULT, "window_file"));

	*(void **)dlsym(RTLD_DEFAULT, "window_address") = buffer;
	key_of(d, buffer, PAGE);
	printf("window: %s\n", is_fresh(d, buffer) ? "fresh" : "stale");
}

/* The regions on all of this process's descriptors of the device. */
static long watches(void)
{
	DIR *folder = opendir("/proc/self/fdinfo");
	long sum = 0;

	for (struct dirent *entry; (entry = readdir(folder));) {
		int fd = openat(dirfd(folder), entry->d_name, O_RDONLY);
		char text[4096] = "", *line;

		if (read(fd, text, sizeof(text) - 1) > 0 && (line = strstr(text, "ummunotify-regions:")))
			sum += atol(strchr(line, ':') + 1);
		close(fd);
	}
	closedir(folder);
	return sum;
}

static char *cache_many(struct domain *d, int count)
{
	char *buffers = map_at(NULL, 2 * count * PAGE);

	for (int i = 0; i < count; i++)
		key_of(d, buffers + 2 * i * PAGE, PAGE);
	return buffers;
}

static void frees(struct domain *d)
{
	long baseline = watches();
	char *buffers = cache_many(d, 500);

	CHECK(watches() >= 500 && !munmap(buffers, 2 * 500 * PAGE));
	while (watches() > baseline)
		usleep(1000);
	puts("frees: the watches have gone");
}

/* Each fork comes while our thread is telling libfabric of freed buffers, under its lock. */
static void forks(struct domain *d)
{
	int status;

	for (int round = 0; round < 20; round++) {
		CHECK(!munmap(cache_many(d, 200), 2 * 200 * PAGE));
		if (fork() == 0) {
			struct fid_domain *another;

			alarm(20);
			_exit(fi_domain(d->fabric, d->info, &another, NULL) != 0);
		}
		CHECK(wait(&status) > 0 && WIFEXITED(status));
	}
	puts("forks: no child hung");
}

static int load_and_install(void)
{
	int (*install)(void) = dlsym(dlopen("libummunotify-fabric.so", RTLD_LAZY), "ummunotify_fabric_install");

	return install();
}

int main(int argc, char **argv)
{
	struct domain d;

	alarm(300);
#ifdef LINKED
	if (strcmp(argv[1], "late"))
		printf("installed: %d, %d\n", ummunotify_fabric_install(), ummunotify_fabric_install());
#endif
	CHECK(strcmp(argv[1], "load") || !load_and_install());
	CHECK(strcmp(argv[1], "exit") || !atexit(use_at_exit));
	d = open_domain();
	for (int i = 1; i < argc; i++) {
		if (!strcmp(argv[i], "exit"))
			domains_at_exit[0] = d, domains_at_exit[1] = open_domain();
		else if (!strcmp(argv[i], "pthread-exit"))
			pthread_exit(NULL);
		else if (!strcmp(argv[i], "overlaps"))
			overlaps(&d);
		else if (!strcmp(argv[i], "crowds"))
			crowds(&d);
		else if (!strcmp(argv[i], "changes"))
			changes(&d);
		else if (!strcmp(argv[i], "domains"))
			two_domains(&d);
		else if (!strcmp(argv[i], "pins"))
			pins(&d);
		else if (!strcmp(argv[i], "window"))
			window(&d);
		else if (!strcmp(argv[i], "gpu"))
			gpu(&d);
		else if (!strcmp(argv[i], "held"))
			held(&d);
		else if (!strcmp(argv[i], "frees"))
			frees(&d);
		else if (!strcmp(argv[i], "forks"))
			forks(&d);
		else if (!strcmp(argv[i], "load"))
			printf("installed: %d\n", load_and_install());
		else if (!strcmp(argv[i], "glibc"))
			printf("glibc %s\n", gnu_get_libc_version());
#ifdef LINKED
		else if (!strcmp(argv[i], "late"))
			printf("installed: %d\n", ummunotify_fabric_install());
#endif
		else
			CHECK(!"a known scene");
	}
	return fflush(stdout);
}
