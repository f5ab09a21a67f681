// SPDX-License-Identifier: GPL-2.0
/* The address space and its notifier. */
#include <linux/delay.h>
#include <linux/hugetlb_inline.h>
#include <linux/mm.h>
#include <linux/mmu_notifier.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "../../../../uapi/include/linux/ummunotify.h"
#include "../../helpers.h"
#include "shim.h"

struct mm_struct *umn_mm_grab(void)
{
	if (!current->mm || (current->flags & PF_KTHREAD))
		return NULL;
	mmgrab(current->mm);
	return current->mm;
}

void umn_mm_drop(struct mm_struct *mm)
{
	mmdrop(mm);
}

uintptr_t umn_mm_end_if_current(struct mm_struct *mm)
{
	return current->mm == mm && !(current->flags & PF_KTHREAD) ? mm->task_size : 0;
}

uintptr_t umn_untagged(uintptr_t address)
{
	return untagged_addr(address);
}

struct umn_mapping umn_mapping_at(uintptr_t address)
{
	struct vm_area_struct *vma;
	unsigned long flags;

	mmap_read_lock(current->mm);
	vma = find_vma(current->mm, address);
	flags = vma && vma->vm_start <= address ? vma->vm_flags : 0;
	mmap_read_unlock(current->mm);
	return (struct umn_mapping){
		.is_accessible = flags & (VM_READ | VM_WRITE),
		.is_a_drivers = flags & (VM_IO | VM_PFNMAP | VM_MIXEDMAP),
	};
}

bool umn_has_signal(void)
{
	return signal_pending(current);
}

/* How many links have been registered, and not yet freed. */
static atomic_long_t links;

struct umn_link {
	struct mmu_notifier notifier;
	const struct umn_watcher *watcher;
};

static enum umn_kind kind_of(const struct mmu_notifier_range *range)
{
	if (likely(range->event == MMU_NOTIFY_UNMAP))
		return umn_kind_Unmap;
	switch (range->event) {
	case MMU_NOTIFY_PROTECTION_VMA:
		return umn_kind_ProtectionVma;
	case MMU_NOTIFY_PROTECTION_PAGE:
		return umn_kind_ProtectionPage;
	case MMU_NOTIFY_SOFT_DIRTY:
		return umn_kind_SoftDirty;
	default:
		return umn_kind_Other;
	}
}

/*
 * Until Linux 6.2, whatever takes away hugetlb entries is announced as an unmap, even if the mapping
 * and its pages both stay.
 */
static bool is_a_false_unmap(const struct mmu_notifier_range *range)
{
#ifdef HAVE_RANGE_VMA
	u32 cause;

	if (likely(!range->vma || !is_vm_hugetlb_page(range->vma)))
		return false;
	cause = range->mm == current->mm ? umn_own_cause(range->start, range->start, range->end) : 0;
	return cause != UMMUNOTIFY_CAUSE_RELEASE && cause != UMMUNOTIFY_CAUSE_MAPPED_OVER &&
	       cause != UMMUNOTIFY_CAUSE_MOVED_OVER;
#else
	return false;
#endif
}

static int range_start(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	enum umn_kind kind = kind_of(range);

	if (kind == umn_kind_Unmap && is_a_false_unmap(range))
		kind = umn_kind_Other;
	umn_rs_start(container_of(notifier, struct umn_link, notifier)->watcher, (uintptr_t)range,
		     range->start, range->end, kind, range->mm);
	return 0;
}

/* Unmap and Other end alike. */
static void range_end(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	umn_rs_end(container_of(notifier, struct umn_link, notifier)->watcher, (uintptr_t)range,
		   range->start, range->end, kind_of(range));
}

static void link_free(struct mmu_notifier *notifier)
{
	struct umn_link *link = container_of(notifier, struct umn_link, notifier);

	umn_rs_forget(link->watcher);
	kfree(link);
	atomic_long_dec_return_release(&links);
}

static const struct mmu_notifier_ops notifier_ops = {
	.invalidate_range_start = range_start,
	.invalidate_range_end = range_end,
	.free_notifier = link_free,
};

struct umn_link *umn_link_new(const struct umn_watcher *watcher)
{
	struct umn_link *link = umn_alloc(sizeof(*link));

	if (link)
		*link = (struct umn_link){ .notifier.ops = &notifier_ops, .watcher = watcher };
	return link;
}

int umn_link_register(struct umn_link *link)
{
	sigset_t blocked, saved;
	int status;

	/* Registration walks every VMA, and starts over at any pending signal. */
	siginitsetinv(&blocked, sigmask(SIGKILL) | sigmask(SIGSTOP));
	sigprocmask(SIG_BLOCK, &blocked, &saved);
	status = mmu_notifier_register(&link->notifier, current->mm);
	sigprocmask(SIG_SETMASK, &saved, NULL);
	if (!status)
		atomic_long_inc(&links);
	return status;
}

void umn_link_put(struct umn_link *link)
{
	mmu_notifier_put(&link->notifier);
}

void umn_wait_for_links(void)
{
	while (atomic_long_read_acquire(&links))
		msleep(1);
	/* link_free() runs with bottom halves off, so this waits until it has left our code. */
	synchronize_rcu();
}
