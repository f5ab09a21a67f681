/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR MIT OR Apache-2.0 */
/*
 * The interface of /dev/ummunotify: register ranges of your address space, map a counter that
 * moves when one of them changes, and read which ones did. docs/abi.md has the full rules.
 *
 * Both structures are 32 bytes, in native byte order, for 32-bit and 64-bit processes alike.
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
	__u32 flags;		/* must be 0 once any feature is on */
	__u32 reserved;		/* likewise */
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

/* Events say why they fired, with the UNMAPPED and REPLACED flags. */
#define UMMUNOTIFY_FEATURE_REASONS	(1 << 0)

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

#endif /* _LINUX_UMMUNOTIFY_H */
