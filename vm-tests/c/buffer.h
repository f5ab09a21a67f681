/* A buffer for large messages, and ways to put new pages behind its addresses. */
#pragma once

#include "check.h"
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>

#define LENGTH (128 << 10)

/* The transports' own hooks see only the last. */
enum change { MREMAP, PUNCH, TRUNCATE, MUNMAP };
#define UNSEEN_CHANGES 3

struct buffer {
	char *start;
	int file;
};

/* It has a gap on both sides, so that no cache merges it with another. */
static inline struct buffer new_buffer(enum change change)
{
	char *room = mmap(NULL, 3 * LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct buffer buffer = { map_at(room + LENGTH, LENGTH), -1 };

	if (change == PUNCH || change == TRUNCATE) {
		buffer.file = memfd_create("buffer", 0);
		CHECK(!ftruncate(buffer.file, LENGTH));
		CHECK(mmap(buffer.start, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
			   buffer.file, 0) == buffer.start);
	}
	return buffer;
}

static inline void apply(enum change change, struct buffer buffer)
{
	switch (change) {
	case MREMAP:
		/* Up to 1.14, UCX's hook on the libc function loses the last argument. */
		CHECK(syscall(SYS_mremap, new_buffer(MREMAP).start, LENGTH, LENGTH,
			      MREMAP_MAYMOVE | MREMAP_FIXED, buffer.start) == (long)buffer.start);
		break;
	case PUNCH:
		CHECK(!fallocate(buffer.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, LENGTH));
		break;
	case TRUNCATE:
		CHECK(!ftruncate(buffer.file, 0) && !ftruncate(buffer.file, LENGTH));
		break;
	case MUNMAP:
		CHECK(!munmap(buffer.start, LENGTH));
		map_at(buffer.start, LENGTH);
		break;
	}
}

static inline bool is_all(const char *start, char byte)
{
	return start[0] == byte && !memcmp(start, start + 1, LENGTH - 1);
}

static inline void print_result(const char *scene, const char *side, int wrong, int all)
{
	printf("%s, at the %s: %s (%d of %d messages had the right bytes)\n", scene, side,
	       wrong ? "WRONG" : "right", all - wrong, all);
	fflush(stdout);
}
