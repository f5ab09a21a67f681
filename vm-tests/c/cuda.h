/* What the tests use of the stand-in for the CUDA driver. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <time.h>

int cuMemAlloc_v2(char **start, size_t length);
int cuMemAllocManaged(char **start, size_t length, unsigned int flags);
int cuMemAllocAsync(char **start, size_t length, void *stream);
int cuMemFree_v2(char *start);
int cuMemcpyAsync(void *to, const void *from, size_t length, void *stream);
int cuPointerGetAttribute(void *value, int attribute, char *address);

/* The rest is not the driver's. This gives the pages behind an address of the GPU's. */
char *gpu_pages(const void *address);
/* Gives an allocation new pages under the same id, as a pool may. */
void gpu_remap(char *start);
extern int gpu_registrations, gpu_queries;

/* Prints the least that a hundredth of 100 rounds of `work` takes, in the clock's nanoseconds. */
#define PRINT_TIME(work)                                                                            \
	do {                                                                                        \
		long least = 1L << 60, took;                                                        \
		struct timespec from, to;                                                           \
												    \
		for (int run = 0; run < 20; run++) {                                                \
			clock_gettime(CLOCK_MONOTONIC, &from);                                      \
			for (int round = 0; round < 100; round++)                                   \
				work;                                                               \
			clock_gettime(CLOCK_MONOTONIC, &to);                                        \
			took = (to.tv_sec - from.tv_sec) * 1000000000L + to.tv_nsec - from.tv_nsec; \
			least = took < least ? took : least;                                        \
		}                                                                                   \
		printf("%ld\n", least / 100);                                                       \
	} while (0)
