/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR MIT OR Apache-2.0 */
/*
 * The interface of /dev/ummunotify: register ranges of your address space, map a counter that
 * moves when one of them changes, and read which ones did. docs/abi.md has the full rules.
 *
 * The structures are in native byte order, and the same for 32-bit and 64-bit processes.
 */
#ifndef _LINUX_UMMUNOTIFY_H
#define _LINUX_UMMUNOTIFY_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* The argument of UMMUNOTIFY_REGISTER_REGION. */
struct ummunotify_register_ioctl {
	__u64 start;		/* included */
	__u64 end;		/* excluded; if equal to start, that one byte is watched */
	__u64 user_cookie;	/* names the region; unique on this open file */
	__u32 flags;		/* UMMUNOTIFY_REGISTER_FLAG_; ignored while no feature is on */
	__u32 reserved;		/* must be 0 once any feature is on */
};

/* The argument of UMMUNOTIFY_REPLACE_REGION. */
struct ummunotify_replace_ioctl {
	struct ummunotify_register_ioctl region;	/* the region to add */
	__u64 old_cookie;				/* the one to drop first, if it exists */
};

/* The argument of UMMUNOTIFY_IDENTIFY_PAGES. */
struct ummunotify_identify_ioctl {
	__u64 start;	/* the address of the first page */
	__u64 pages;	/* at most 512 */
	__u64 ids;	/* the address of that many __u32s, to fill in */
};

/* What read() returns. */
struct ummunotify_event {
	__u32 type;
	__u32 flags;
	__u64 hint_start;
	__u64 hint_end;
	__u64 user_cookie_counter;	/* INVAL: the cookie. LAST: the counter. */
};

#define UMMUNOTIFY_MAGIC		'U'

/* Takes the wanted UMMUNOTIFY_FEATURE_ bits, and leaves the granted ones. Call it first. */
#define UMMUNOTIFY_EXCHANGE_FEATURES	_IOWR(UMMUNOTIFY_MAGIC, 1, __u32)
#define UMMUNOTIFY_REGISTER_REGION	_IOW(UMMUNOTIFY_MAGIC, 2, struct ummunotify_register_ioctl)
/* Takes a pointer to the cookie. */
#define UMMUNOTIFY_UNREGISTER_REGION	_IOW(UMMUNOTIFY_MAGIC, 3, __u64)
#define UMMUNOTIFY_REPLACE_REGION	_IOW(UMMUNOTIFY_MAGIC, 4, struct ummunotify_replace_ioctl)
#define UMMUNOTIFY_IDENTIFY_PAGES	_IOW(UMMUNOTIFY_MAGIC, 5, struct ummunotify_identify_ioctl)

/* Events say why they fired, with the UNMAPPED and REPLACED flags. */
#define UMMUNOTIFY_FEATURE_REASONS	(1 << 0)
/* These allow the flag, or the ioctl, of the same name. */
#define UMMUNOTIFY_FEATURE_ONE_SHOT	(1 << 1)
#define UMMUNOTIFY_FEATURE_ORDINARY	(1 << 2)
#define UMMUNOTIFY_FEATURE_REPLACE	(1 << 3)
/* The __u64 after the counter counts how many of the file's descriptors have been closed. */
#define UMMUNOTIFY_FEATURE_CLOSES	(1 << 4)
/* These, too, allow the flag or the ioctl of the same name. */
#define UMMUNOTIFY_FEATURE_CERTAIN	(1 << 5)
#define UMMUNOTIFY_FEATURE_CAUSE	(1 << 6)
#define UMMUNOTIFY_FEATURE_SIGNAL	(1 << 7)
#define UMMUNOTIFY_FEATURE_IDENTIFY	(1 << 8)
/*
 * It changes nothing. A module that grants it reveals nothing of frames, and says that a page has
 * changed only on proof.
 */
#define UMMUNOTIFY_FEATURE_PRIVATE_FRAMES	(1 << 9)

/* The id of an address that surely has no ordinary page. */
#define UMMUNOTIFY_PAGE_ID_NONE		0
/* The id of a page that has no entry now, and may still be the same. It proves nothing. */
#define UMMUNOTIFY_PAGE_ID_UNKNOWN	1

/* The region leaves as its event is read, and that read() does not wait. */
#define UMMUNOTIFY_REGISTER_FLAG_ONE_SHOT	(1 << 1)
/* Fail with ENXIO unless start is in ordinary memory. */
#define UMMUNOTIFY_REGISTER_FLAG_ORDINARY	(1 << 2)
/* Its events have the KEPT or the CHANGED flag, where either can be proved. */
#define UMMUNOTIFY_REGISTER_FLAG_CERTAIN	(1 << 5)
/* Its events say what caused them. */
#define UMMUNOTIFY_REGISTER_FLAG_CAUSE		(1 << 6)
/* They do, and a thread of the owner's that causes one gets SIGURG. */
#define UMMUNOTIFY_REGISTER_FLAG_SIGNAL		(1 << 7)

/* Pages of a region changed. */
#define UMMUNOTIFY_EVENT_TYPE_INVAL	0
/* The queue was empty when the counter had this value. */
#define UMMUNOTIFY_EVENT_TYPE_LAST	1

/* The range is the part that changed. Without this flag it is the whole region. */
#define UMMUNOTIFY_EVENT_FLAG_HINT	(1 << 0)
/* A mapping was removed. */
#define UMMUNOTIFY_EVENT_FLAG_UNMAPPED	(1 << 1)
/* Pages changed in any other way. */
#define UMMUNOTIFY_EVENT_FLAG_REPLACED	(1 << 2)
/* The region was one-shot, and has gone. */
#define UMMUNOTIFY_EVENT_FLAG_ENDED	(1 << 3)
/* The region has the pages that it had before it was invalidated, and stays. */
#define UMMUNOTIFY_EVENT_FLAG_KEPT	(1 << 4)
/* It surely has not. */
#define UMMUNOTIFY_EVENT_FLAG_CHANGED	(1 << 5)
/* (flags >> SHIFT) & MASK is a UMMUNOTIFY_CAUSE_, or 0. */
#define UMMUNOTIFY_EVENT_CAUSE_SHIFT	6
#define UMMUNOTIFY_EVENT_CAUSE_MASK	15
/* flags >> SHIFT is the id of the thread that was signalled, or 0. */
#define UMMUNOTIFY_EVENT_THREAD_SHIFT	10

/* There were several causes, or the invalidation was large. */
#define UMMUNOTIFY_CAUSE_UNKNOWN	1
/* Reclaim, compaction, or a thread of the kernel's. */
#define UMMUNOTIFY_CAUSE_KERNEL		2
/* A task of another address space. */
#define UMMUNOTIFY_CAUSE_OTHER_PROCESS	3
/* A page fault of the owner's, as for copy-on-write. */
#define UMMUNOTIFY_CAUSE_FAULT		4
/* The owner gave it up: munmap, brk, shmdt, mremap away, or PROT_NONE over it. */
#define UMMUNOTIFY_CAUSE_RELEASE	5
/* The owner's madvise. */
#define UMMUNOTIFY_CAUSE_DISCARD	6
/* The owner put another mapping there: MAP_FIXED, SHM_REMAP or remap_file_pages. */
#define UMMUNOTIFY_CAUSE_MAPPED_OVER	7
/* The owner moved another mapping there with mremap. */
#define UMMUNOTIFY_CAUSE_MOVED_OVER	8
/* The owner truncated the file, or punched a hole in it. */
#define UMMUNOTIFY_CAUSE_FILE		9
/* Any other system call of the owner's, such as one that pins. */
#define UMMUNOTIFY_CAUSE_OTHER_CALL	10

#endif /* _LINUX_UMMUNOTIFY_H */
