/* What the C tests share. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

#define CHECK(condition)                                                                      \
	do {                                                                                  \
		if (!(condition)) {                                                           \
			fprintf(stderr, "%s:%d: failed: %s (errno %d)\n", __FILE__, __LINE__, \
				#condition, errno);                                           \
			exit(1);                                                              \
		}                                                                             \
	} while (0)

/* Maps anonymous memory, at `address` if that is not null. */
static inline char *map_at(void *address, size_t length)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
	void *memory = mmap(address, length, PROT_READ | PROT_WRITE, flags, -1, 0);

	CHECK(memory != MAP_FAILED);
	return (char *)memory;
}

/* Puts new pages at `address`, with raw system calls, which no patched libc sees. */
static inline void replace_raw(void *address, size_t length)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;

	CHECK(syscall(SYS_mmap, address, length, PROT_READ | PROT_WRITE, flags, -1, 0) ==
	      (long)address);
}
