// SPDX-License-Identifier: GPL-2.0
/* What both builds need to know of the calling task, through macros that Rust cannot call. */
#include <linux/compat.h>
#include <linux/jiffies.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/uaccess.h>
#include <uapi/linux/userfaultfd.h>

#include <asm/syscall.h>
#include <asm/unistd.h>

#include "../../uapi/include/linux/ummunotify.h"
#include "helpers.h"
#ifdef UMMUNOTIFY_PORTABLE
#include "portable/shim/compat.h"
#endif

/* The cause of an invalidation that cannot have replaced a page. */
#define NO_CAUSE 0

u32 umn_cpu_count(void)
{
	return nr_cpu_ids;
}

u32 umn_this_cpu(void)
{
	return raw_smp_processor_id();
}

u64 umn_budget_period(void)
{
	return jiffies / DIV_ROUND_UP(HZ, 50);
}

bool umn_is_current(struct mm_struct *mm)
{
	return current->mm == mm;
}

bool umn_is_housekeeping(void)
{
	return current->flags & (PF_MEMALLOC | PF_KTHREAD);
}

/*
 * Whether the range from `start` to `end` has one end of the call's own range inside it. The kernel
 * announces that as it splits a mapping or a huge page there. What a call does to its own range is
 * announced apart.
 */
static bool is_a_split(unsigned long start, unsigned long end, unsigned long address,
		       unsigned long len)
{
	unsigned long low = untagged_addr(address) & PAGE_MASK;
	unsigned long high = PAGE_ALIGN(untagged_addr(address) + len);

	return (start < low && low < end) || (start < high && high < end);
}

/* For shared hugetlb page tables, the kernel widens what these announce. */
static bool is_a_discard(int advice)
{
#ifdef MADV_DONTNEED_LOCKED
	if (advice == MADV_DONTNEED_LOCKED)
		return true;
#endif
	return advice == MADV_DONTNEED || advice == MADV_REMOVE;
}

u32 umn_own_cause(unsigned long address, unsigned long start, unsigned long end)
{
	struct pt_regs *regs = task_pt_regs(current);
	unsigned long args[6];

	/* These have no call of their own. */
	if (current->flags & (PF_IO_WORKER | PF_EXITING))
		return UMMUNOTIFY_CAUSE_OTHER_CALL;
	if (syscall_get_nr(current, regs) == -1)
		return UMMUNOTIFY_CAUSE_FAULT;
	/* Its calls have other numbers. */
	if (in_compat_syscall())
		return UMMUNOTIFY_CAUSE_OTHER_CALL;
	syscall_get_arguments(current, regs, args);
	switch (syscall_get_nr(current, regs)) {
	case __NR_munmap:
	case __NR_brk:
	case __NR_shmdt:
		return UMMUNOTIFY_CAUSE_RELEASE;
	case __NR_mremap:
		return args[3] & MREMAP_FIXED && address - args[4] < args[2] ?
			       UMMUNOTIFY_CAUSE_MOVED_OVER : UMMUNOTIFY_CAUSE_RELEASE;
	case __NR_mmap:
		return args[2] == PROT_NONE ? UMMUNOTIFY_CAUSE_RELEASE : UMMUNOTIFY_CAUSE_MAPPED_OVER;
	case __NR_shmat:
	case __NR_remap_file_pages:
		return UMMUNOTIFY_CAUSE_MAPPED_OVER;
	case __NR_madvise:
		if (end - start > PMD_SIZE && is_a_discard(args[2]))
			return UMMUNOTIFY_CAUSE_DISCARD;
		return is_a_split(start, end, args[0], args[1]) ? NO_CAUSE : UMMUNOTIFY_CAUSE_DISCARD;
#ifdef __NR_process_madvise
	case __NR_process_madvise:
		return UMMUNOTIFY_CAUSE_DISCARD;
#endif
	case __NR_truncate:
	case __NR_ftruncate:
	case __NR_fallocate:
	case __NR_openat:
		return UMMUNOTIFY_CAUSE_FILE;
	case __NR_mprotect:
	case __NR_pkey_mprotect:
	case __NR_mlock:
	case __NR_mlock2:
	case __NR_munlock:
	case __NR_mbind:
#ifdef __NR_set_mempolicy_home_node
	case __NR_set_mempolicy_home_node:
#endif
#ifdef __NR_mseal
	case __NR_mseal:
#endif
		return is_a_split(start, end, args[0], args[1]) ? NO_CAUSE : UMMUNOTIFY_CAUSE_OTHER_CALL;
	case __NR_prctl:
		/* PR_SET_VMA names a range. */
		return is_a_split(start, end, args[2], args[3]) ? NO_CAUSE : UMMUNOTIFY_CAUSE_OTHER_CALL;
	case __NR_ioctl:
		return (u32)args[1] == UFFDIO_REGISTER || (u32)args[1] == UFFDIO_UNREGISTER ?
			       NO_CAUSE : UMMUNOTIFY_CAUSE_OTHER_CALL;
	default:
		return UMMUNOTIFY_CAUSE_OTHER_CALL;
	}
}

u32 umn_signal_caller(void)
{
	/* A blocked signal would arrive later, and point at the wrong code. */
	if (sigismember(&current->blocked, SIGURG) || send_sig(SIGURG, current, 1))
		return 0;
	return task_pid_vnr(current);
}
