// SPDX-License-Identifier: GPL-2.0
/*
 * Gives the portable build its kernel. This file owns every kernel structure and function pointer,
 * and decides nothing. boundary.h has the contract of each function that crosses to or from Rust.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/compat.h>
#include <linux/cred.h>
#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/interval_tree.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/mmu_notifier.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "boundary.h"
#include "compat.h"

/* What forest/tree.rs assumes. */
#define SAME_PLACE(theirs, ours) \
	(offsetof(struct interval_tree_node, theirs) == offsetof(struct umn_interval, ours))
static_assert(sizeof(struct interval_tree_node) == sizeof(struct umn_interval));
static_assert(SAME_PLACE(rb.__rb_parent_color, parent));
static_assert(SAME_PLACE(rb.rb_right, right) && SAME_PLACE(rb.rb_left, left));
static_assert(SAME_PLACE(start, start) && SAME_PLACE(last, last));
static_assert(SAME_PLACE(__subtree_last, subtree_last));
static_assert(sizeof(struct rb_root_cached) == sizeof(struct umn_tree));
static_assert(offsetof(struct rb_root_cached, rb_root.rb_node) == offsetof(struct umn_tree, root));
typedef void tree_change_t(struct interval_tree_node *, struct rb_root_cached *);
static_assert(__same_type(interval_tree_insert, tree_change_t));
static_assert(__same_type(interval_tree_remove, tree_change_t));

void *umn_alloc(uintptr_t size)
{
	return kmalloc(size, GFP_KERNEL_ACCOUNT);
}

void umn_free(void *memory)
{
	kfree(memory);
}

/* With a constant size, a hardened kernel skips its costly search for the object. */
#define COPY(copy, to, from, len)               \
	((len) == 8  ? copy(to, from, 8) :      \
	 (len) == 32 ? copy(to, from, 32) :     \
	 (len) == 40 ? copy(to, from, 40) : copy(to, from, len))

bool umn_copy_in(uint8_t *to, uintptr_t from, uintptr_t len)
{
	return !COPY(copy_from_user, to, (const void __user *)from, len);
}

bool umn_copy_out(uintptr_t to, const uint8_t *from, uintptr_t len)
{
	return !COPY(copy_to_user, (void __user *)to, from, len);
}

void umn_reschedule(void)
{
	cond_resched();
}

uintptr_t umn_pud_size(void)
{
	/* PUD_SIZE itself is larger where that level is folded away. */
	return PMD_SIZE * PTRS_PER_PMD;
}

uintptr_t umn_page_size(void)
{
	return PAGE_SIZE;
}

uint32_t umn_current_user(void)
{
	return __kuid_val(current_uid());
}

const bool umn_copies_protected_pins = COPIES_PROTECTED_PINS;

/* Locks and waits */

struct spinlock *umn_spin_new(void)
{
	spinlock_t *state_lock = umn_alloc(sizeof(*state_lock));

	if (state_lock)
		spin_lock_init(state_lock);
	return state_lock;
}

void umn_spin_lock(struct spinlock *lock)
{
	spin_lock(lock);
}

void umn_spin_unlock(struct spinlock *lock)
{
	spin_unlock(lock);
}

struct mutex *umn_mutex_new(void)
{
	struct mutex *regions_lock = umn_alloc(sizeof(*regions_lock));

	if (regions_lock)
		mutex_init(regions_lock);
	return regions_lock;
}

int umn_mutex_lock_killable(struct mutex *lock)
{
	return mutex_lock_killable(lock);
}

void umn_mutex_unlock(struct mutex *lock)
{
	mutex_unlock(lock);
}

struct wait_queue_head *umn_queue_new(void)
{
	struct wait_queue_head *queue = umn_alloc(sizeof(*queue));

	if (queue)
		init_waitqueue_head(queue);
	return queue;
}

void umn_queue_wake(struct wait_queue_head *queue)
{
	/* The condition was changed under the lock that waiters take, or before a full barrier. */
	if (waitqueue_active(queue))
		wake_up_all(queue);
}

static_assert(sizeof(struct wait_queue_entry) <= sizeof(struct umn_waiter));

void umn_waiter_init(struct umn_waiter *waiter)
{
	init_wait_entry((struct wait_queue_entry *)waiter, 0);
}

bool umn_waiter_prepare(struct umn_waiter *waiter, struct wait_queue_head *queue, bool is_killable)
{
	return prepare_to_wait_event(queue, (struct wait_queue_entry *)waiter,
				     is_killable ? TASK_KILLABLE : TASK_INTERRUPTIBLE);
}

void umn_waiter_sleep(void)
{
	schedule();
}

void umn_waiter_finish(struct umn_waiter *waiter, struct wait_queue_head *queue)
{
	finish_wait(queue, (struct wait_queue_entry *)waiter);
}

/* The address space and its notifier */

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
		.is_a_drivers = flags & (VM_IO | VM_PFNMAP),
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
	switch (range->event) {
	case MMU_NOTIFY_UNMAP:
		return umn_kind_Unmap;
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

static int range_start(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	umn_rs_start(container_of(notifier, struct umn_link, notifier)->watcher, (uintptr_t)range,
		     range->start, range->end, kind_of(range));
	return 0;
}

static void range_end(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	const struct umn_watcher *watcher = container_of(notifier, struct umn_link, notifier)->watcher;

	if (!umn_rs_end_alone(watcher, (uintptr_t)range))
		umn_rs_end(watcher, (uintptr_t)range, range->start, range->end, kind_of(range));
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

/* The counter's page, and the readers */

struct umn_outlet {
	struct page *page;
	struct wait_queue_head *readers;
	struct fasync_struct *fasync;
};

struct umn_outlet *umn_outlet_new(struct wait_queue_head *readers)
{
	struct umn_outlet *outlet = umn_alloc(sizeof(*outlet));

	if (!outlet)
		return NULL;
	*outlet = (struct umn_outlet){ .readers = readers };
	outlet->page = alloc_page(GFP_MAPPABLE | __GFP_ZERO);
	if (outlet->page)
		return outlet;
	kfree(outlet);
	return NULL;
}

void umn_outlet_free(struct umn_outlet *outlet)
{
	put_page(outlet->page);
	kfree(outlet);
}

uint64_t *umn_outlet_counter(struct umn_outlet *outlet)
{
	return page_address(outlet->page);
}

void umn_outlet_wake(struct umn_outlet *outlet)
{
	umn_queue_wake(outlet->readers);
	kill_fasync(&outlet->fasync, SIGIO, POLL_IN);
}

/* The device */

static struct umn_settings settings = {
	.max_regions = 4194304,
	.in_flight_slots = 128,
	.max_files = 1024,
};

module_param_named(max_regions, settings.max_regions, uint, 0);
MODULE_PARM_DESC(max_regions, "Most regions on one open file (default 4194304)");
module_param_named(in_flight_slots, settings.in_flight_slots, uint, 0);
MODULE_PARM_DESC(in_flight_slots,
		 "Concurrent invalidations told apart per open file (default 128, at most 1024)");
module_param_named(max_files, settings.max_files, uint, 0);
MODULE_PARM_DESC(max_files, "Most open files for one address space (default 1024)");
module_param_named(max_user_regions, settings.max_user_regions, uint, 0);
MODULE_PARM_DESC(max_user_regions,
		 "Most regions for one user (default 0: what fits in an eighth of memory)");

static struct umn_module *shared;

static int file_open(struct inode *inode, struct file *file)
{
	struct umn_opened *opened;
	int status = umn_rs_open(shared, (file->f_flags & O_ACCMODE) == O_RDONLY, &opened);

	if (status)
		return status;
	file->private_data = opened;
	return stream_open(inode, file);
}

static int file_flush(struct file *file, fl_owner_t owner)
{
	umn_rs_flush(file->private_data);
	return 0;
}

static int file_release(struct inode *inode, struct file *file)
{
	umn_rs_release(file->private_data);
	return 0;
}

static long file_ioctl(struct file *file, unsigned int command, unsigned long arg)
{
	return umn_rs_ioctl(file->private_data, command, arg);
}

static ssize_t file_read(struct file *file, char __user *buffer, size_t len, loff_t *position)
{
	return umn_rs_read(file->private_data, (uintptr_t)buffer, len,
			   !(READ_ONCE(file->f_flags) & O_NONBLOCK));
}

static __poll_t file_poll(struct file *file, poll_table *table)
{
	poll_wait(file, umn_rs_outlet(file->private_data)->readers, table);
	return umn_rs_is_readable(file->private_data) ? EPOLLIN | EPOLLRDNORM : 0;
}

static int file_fasync(int fd, struct file *file, int on)
{
	return fasync_helper(fd, file, on, &umn_rs_outlet(file->private_data)->fasync);
}

/* Mapping the page on demand is what lets it survive MADV_DONTNEED. */
static vm_fault_t counter_fault(struct vm_fault *fault)
{
	struct vm_area_struct *vma = fault->vma;

	return vmf_insert_page(vma, vma->vm_start, umn_rs_outlet(vma->vm_file->private_data)->page);
}

static const struct vm_operations_struct counter_ops = { .fault = counter_fault };

static int file_mmap(struct file *file, struct vm_area_struct *vma)
{
	/* For a read-only file, MAP_SHARED sets only VM_MAYSHARE, and never VM_WRITE. */
	int status = umn_rs_check_mmap(file->private_data, vma->vm_pgoff, vma_pages(vma),
				       vma->vm_flags & VM_MAYSHARE);

	if (status)
		return status;
	vm_flags_clear(vma, VM_MAYWRITE);
	vm_flags_set(vma, VM_DONTEXPAND | VM_MIXEDMAP);
	vma->vm_ops = &counter_ops;
	return 0;
}

void umn_show(struct seq_file *out, const char *key, uint64_t value)
{
	seq_printf(out, "ummunotify-%s:\t%llu\n", key, value);
}

static void file_show_fdinfo(struct seq_file *out, struct file *file)
{
	umn_rs_fdinfo(file->private_data, out);
}

static const struct file_operations file_ops = {
	.owner = THIS_MODULE,
	.open = file_open,
	.flush = file_flush,
	.release = file_release,
	.unlocked_ioctl = file_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.read = file_read,
	.poll = file_poll,
	.fasync = file_fasync,
	.mmap = file_mmap,
	.show_fdinfo = file_show_fdinfo,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "ummunotify",
	.fops = &file_ops,
	/* Anyone may open it: a file sees only its opener's address space. */
	.mode = 0666,
};

static int __init ummunotify_init(void)
{
	const char *objection = umn_rs_objection(&settings);
	int status;

	if (objection) {
		pr_err("%s\n", objection);
		return -EINVAL;
	}
	shared = umn_rs_load(&settings, totalram_pages() << PAGE_SHIFT);
	if (!shared)
		return -ENOMEM;
	status = misc_register(&device);
	if (status)
		umn_rs_unload(shared);
	return status;
}

static void __exit ummunotify_exit(void)
{
	misc_deregister(&device);
	while (atomic_long_read_acquire(&links))
		msleep(1);
	/* link_free() runs with bottom halves off, so this waits until it has left our code. */
	synchronize_rcu();
	umn_rs_unload(shared);
}

module_init(ummunotify_init);
module_exit(ummunotify_exit);
MODULE_AUTHOR("The ummunotify developers");
MODULE_DESCRIPTION("Userspace notification of changes to a process's pages");
MODULE_LICENSE("GPL");
MODULE_VERSION(UMMUNOTIFY_VERSION);
MODULE_INFO(build, "portable");
