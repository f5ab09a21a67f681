// SPDX-License-Identifier: GPL-2.0
/* An open file: its operations, its counter's page, and its readers. */
#include <linux/compat.h>
#include <linux/fs.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/seq_file.h>
#include <linux/slab.h>

#include "shim.h"

struct umn_counter_page {
	struct page *page;
	struct wait_queue_head *readers;
	struct fasync_struct *fasync;
};

struct umn_counter_page *umn_counter_page_new(struct wait_queue_head *readers)
{
	struct umn_counter_page *counter = umn_alloc(sizeof(*counter));

	if (!counter)
		return NULL;
	*counter = (struct umn_counter_page){ .readers = readers };
	counter->page = alloc_page(GFP_MAPPABLE | __GFP_ZERO);
	if (counter->page)
		return counter;
	kfree(counter);
	return NULL;
}

void umn_counter_page_free(struct umn_counter_page *counter)
{
	put_page(counter->page);
	kfree(counter);
}

uint64_t *umn_counter_page_words(struct umn_counter_page *counter)
{
	return page_address(counter->page);
}

void umn_counter_page_signal(struct umn_counter_page *counter)
{
	kill_fasync(&counter->fasync, SIGIO, POLL_IN);
}

static int file_open(struct inode *inode, struct file *file)
{
	struct umn_opened *opened;
	int status = umn_rs_open(umn_shared, (file->f_flags & O_ACCMODE) == O_RDONLY, &opened);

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
	poll_wait(file, umn_rs_counter_page(file->private_data)->readers, table);
	return umn_rs_is_readable(file->private_data) ? EPOLLIN | EPOLLRDNORM : 0;
}

static int file_fasync(int fd, struct file *file, int on)
{
	return fasync_helper(fd, file, on, &umn_rs_counter_page(file->private_data)->fasync);
}

/* Mapping the page on demand is what lets it survive MADV_DONTNEED. */
static vm_fault_t counter_fault(struct vm_fault *fault)
{
	struct vm_area_struct *vma = fault->vma;

	return vmf_insert_page(vma, vma->vm_start, umn_rs_counter_page(vma->vm_file->private_data)->page);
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

const struct file_operations umn_file_ops = {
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
