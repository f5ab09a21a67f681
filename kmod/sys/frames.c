// SPDX-License-Identifier: GPL-2.0
/*
 * Reads page tables, for both builds. No frame's number leaves this file.
 *
 * What does leave it is SipHash under a key of the address space's own. To anyone who lacks the key,
 * such values are random numbers that are equal for equal inputs. Whether there was a page at all is
 * returned apart from them, and depends only on the kinds of the entries.
 *
 * A page's hash is that of its address and its frame. A digest of many pages must be cheaper, so it is the
 * hash of a sum: the address and each frame are multiplied by secret random numbers, and added in 128 bits,
 * where they cannot overflow. Any two different inputs have the same sum with a chance of at most 1 in 2^64.
 */
#include <linux/fs.h>
#include <linux/hugetlb_inline.h>
#include <linux/mm.h>
#include <linux/mutex.h>
#include <linux/pagemap.h>
#include <linux/random.h>
#include <linux/sched/signal.h>
#include <linux/userfaultfd_k.h>

#include "helpers.h"

#define MOST_PAGES 512

typedef unsigned __int128 sum_t;

/* One for each page of a digest, and one for its address. They never change once a key exists. */
static u64 multipliers[MOST_PAGES + 1];

void umn_new_key(siphash_key_t *key)
{
	static DEFINE_MUTEX(lock);
	static bool are_chosen;

	/* Not at loading, which can come before the kernel has gathered its entropy. */
	mutex_lock(&lock);
	if (!are_chosen)
		get_random_bytes(multipliers, sizeof(multipliers));
	are_chosen = true;
	mutex_unlock(&lock);
	get_random_bytes(key, sizeof(*key));
}

/* Where a walk has ended: in a table of small pages, in a huge page, or else nowhere. */
struct leaf {
	pte_t *ptep;
	unsigned long huge_frame;
	bool is_huge, is_huge_writable;
	/* The entry that the walk took last, if it got down to that level. */
	pmd_t *pmdp;
};

/*
 * It takes no lock and reads each entry once, so the caller must have interrupts off. What keeps the
 * tables from being freed meanwhile depends on whose they are.
 *
 * The calling task's own are kept as for get_user_pages_fast(). Whoever frees one first interrupts each
 * CPU that is using the address space, or waits for an RCU grace period.
 *
 * For another process's tables that is not enough, since this CPU gets no such interrupt. Those are
 * walked only from a notifier, and are kept by the lock that its caller holds: mmap_lock, or the
 * reverse-map lock of the mapping that is being invalidated. The kernel frees a mapping's tables only
 * once it has taken the mapping out under those locks. Each walk stays in a table that also holds an
 * invalidated address. The few tables that a live mapping can lose without those locks are freed by RCU.
 */
static __always_inline struct leaf walk(struct mm_struct *mm, unsigned long address)
{
	pgd_t *pgdp = pgd_offset(mm, address), pgd = READ_ONCE(*pgdp);
	struct leaf leaf = {};
	p4d_t *p4dp, p4d;
	pud_t *pudp, pud;
	pmd_t pmd;

	if (pgd_none(pgd))
		return leaf;
	p4dp = p4d_offset_lockless(pgdp, pgd, address);
	p4d = READ_ONCE(*p4dp);
	if (p4d_none(p4d))
		return leaf;
	pudp = pud_offset_lockless(p4dp, p4d, address);
	pud = READ_ONCE(*pudp);
	if (!pud_present(pud))
		return leaf;
	if (pud_leaf(pud)) {
		leaf.huge_frame = pud_pfn(pud) + ((address & ~PUD_MASK) >> PAGE_SHIFT);
		leaf.is_huge = true;
		leaf.is_huge_writable = pud_write(pud);
		return leaf;
	}
	leaf.pmdp = pmd_offset_lockless(pudp, pud, address);
	pmd = READ_ONCE(*leaf.pmdp);
	if (!pmd_present(pmd))
		return leaf;
	if (pmd_leaf(pmd)) {
		leaf.huge_frame = pmd_pfn(pmd) + ((address & ~PMD_MASK) >> PAGE_SHIFT);
		leaf.is_huge = true;
		leaf.is_huge_writable = pmd_write(pmd);
	} else if (!pmd_bad(pmd)) {
		leaf.ptep = pte_offset_kernel(&pmd, address);
	}
	return leaf;
}

static __always_inline bool sum_table(sum_t *sum, pte_t *ptep, unsigned long pages)
{
	unsigned long at = 0;

#ifdef CONFIG_X86
	/* pte_pfn() costs three times as much, for the sake of entries that are rare. */
	u64 mask = PTE_PFN_MASK;

	for (; at + 2 <= pages; at += 2) {
		u64 one = READ_ONCE(ptep[at].pte), two = READ_ONCE(ptep[at + 1].pte);

		if (((one - _PAGE_PRESENT) | (two - _PAGE_PRESENT)) & (_PAGE_PRESENT | _PAGE_SPECIAL))
			break;
		*sum += (sum_t)multipliers[at] * (one & mask);
		*sum += (sum_t)multipliers[at + 1] * (two & mask);
	}
#endif
	for (; at < pages; at++) {
		pte_t pte = READ_ONCE(ptep[at]);

		if (!pte_present(pte) || pte_special(pte))
			return false;
		*sum += (sum_t)multipliers[at] * PFN_PHYS(pte_pfn(pte));
	}
	return true;
}

/* Returns false unless all of the pages are mapped and ordinary. */
static bool sum_frames(struct mm_struct *mm, unsigned long start, unsigned long pages, sum_t *result)
{
	sum_t sum = (sum_t)multipliers[MOST_PAGES] * start;
	unsigned long flags, at;
	struct leaf leaf;
	bool is_whole;

	if (start >= mm->task_size || pages > MOST_PAGES - pte_index(start) % MOST_PAGES)
		return false;
	local_irq_save(flags);
	leaf = walk(mm, start);
	is_whole = leaf.ptep && sum_table(&sum, leaf.ptep, pages);
	local_irq_restore(flags);
	if (leaf.is_huge && pfn_valid(leaf.huge_frame)) {
		for (at = 0; at < pages; at++)
			sum += (sum_t)multipliers[at] * PFN_PHYS(leaf.huge_frame + at);
		is_whole = true;
	}
	*result = sum;
	return is_whole;
}

bool umn_digest(struct mm_struct *mm, const siphash_key_t *key, unsigned long start,
		unsigned long pages, u64 *digest)
{
	sum_t sum;

	if (!sum_frames(mm, start, pages, &sum))
		return false;
	*digest = siphash_2u64(sum, sum >> 64, key);
	return true;
}

unsigned long umn_hash_pages(const siphash_key_t *key, unsigned long start, unsigned long pages,
			     u64 *hashes)
{
	unsigned long flags, found = 0, at;
	struct leaf leaf;

	if (start >= current->mm->task_size)
		return 0;
	pages = min_t(unsigned long, pages, PTRS_PER_PTE - pte_index(start));
	local_irq_save(flags);
	leaf = walk(current->mm, start);
	for (; leaf.ptep && found < pages; found++) {
		pte_t pte = READ_ONCE(leaf.ptep[found]);

		if (!pte_present(pte) || pte_special(pte))
			break;
		hashes[found] = pte_pfn(pte);
	}
	local_irq_restore(flags);
	if (leaf.is_huge && pfn_valid(leaf.huge_frame))
		for (; found < pages; found++)
			hashes[found] = leaf.huge_frame + found;
	for (at = 0; at < found; at++)
		hashes[at] = siphash_2u64(start + at * PAGE_SIZE, hashes[at], key);
	return found;
}

enum entry { NO_ENTRY, SPECIAL_ENTRY, OTHER_ENTRY };

/*
 * The kernel clears an entry for a moment as it changes its protection or splits it, but only under
 * that entry's lock. So a walk without the lock cannot prove that a page has gone. The caller holds
 * mmap_lock, and the mapping is not hugetlb.
 */
static enum entry entry_under_lock(struct mm_struct *mm, unsigned long address)
{
	enum entry entry = OTHER_ENTRY;
	unsigned long flags;
	struct leaf leaf;
	spinlock_t *lock;
	pmd_t pmd;
	pte_t pte;

	local_irq_save(flags);
	leaf = walk(mm, address);
	local_irq_restore(flags);
	if (!leaf.pmdp)
		return leaf.is_huge ? OTHER_ENTRY : NO_ENTRY;
	/* mmap_lock keeps the upper tables, and this keeps the lowest. */
	rcu_read_lock();
	lock = pmd_lock(mm, leaf.pmdp);
	pmd = READ_ONCE(*leaf.pmdp);
	spin_unlock(lock);
	if (pmd_none(pmd)) {
		entry = NO_ENTRY;
	} else if (pmd_present(pmd) && !pmd_leaf(pmd) && !pmd_bad(pmd)) {
		lock = pte_lockptr(mm, &pmd);
		spin_lock(lock);
		pte = READ_ONCE(*pte_offset_kernel(&pmd, address));
		spin_unlock(lock);
		if (pte_none(pte))
			entry = NO_ENTRY;
		else if (pte_present(pte) && pte_special(pte))
			entry = SPECIAL_ENTRY;
	}
	rcu_read_unlock();
	return entry;
}

enum page_state {
	ABSENT,
	/* A fault would map a page that exists already, and wait for no user. */
	CAN_BE_MAPPED,
	UNKNOWN,
};

static enum page_state state_of(struct vm_area_struct *vma, unsigned long address)
{
	enum page_state exists = userfaultfd_armed(vma) ? UNKNOWN : CAN_BE_MAPPED;
	struct inode *inode;
	loff_t offset;

	if (!is_vm_hugetlb_page(vma)) {
		enum entry entry = entry_under_lock(vma->vm_mm, address);

		if (entry == OTHER_ENTRY)
			return exists;
		if (entry == SPECIAL_ENTRY || vma_is_anonymous(vma))
			return ABSENT;
	} else if (!(vma->vm_flags & VM_MAYSHARE)) {
		return UNKNOWN;
	}
	/* A pinned page of a file stays in its page cache until it is truncated. A driver has none. */
	inode = vma->vm_file ? file_inode(vma->vm_file) : NULL;
	if (!inode || !S_ISREG(inode->i_mode) || IS_DAX(inode) ||
	    vma->vm_flags & (VM_IO | VM_PFNMAP | VM_MIXEDMAP))
		return UNKNOWN;
	/* A truncation sets the size and unmaps, and only then empties the page cache. */
	if (((loff_t)vma->vm_pgoff << PAGE_SHIFT) + (address - vma->vm_start) >= i_size_read(inode))
		return ABSENT;
	/* Older kernels number a hugetlb file's cache in huge pages, and linear_page_index() follows them. */
	offset = (loff_t)linear_page_index(vma, address) << PAGE_SHIFT;
	return filemap_range_has_page(vma->vm_file->f_mapping, offset, offset) ? exists : ABSENT;
}

bool umn_find_absent_page(unsigned long start, unsigned long pages)
{
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;
	enum page_state state;
	struct page *page;
	sum_t sum;

	for (; pages--; start += PAGE_SIZE) {
		if (sum_frames(mm, start, 1, &sum))
			continue;
		if (mmap_read_lock_killable(mm))
			return false;
		vma = find_vma(mm, start);
		state = vma && vma->vm_start <= start ? state_of(vma, start) : ABSENT;
		mmap_read_unlock(mm);
		if (state == ABSENT)
			return true;
		if (state == CAN_BE_MAPPED && get_user_pages_fast(start, 1, 0, &page) == 1)
			put_page(page);
	}
	return false;
}

/* Whether any mapping from `first` to `last` has these `flags` under `mask`, or we have been killed. */
static bool has_mapping(unsigned long first, unsigned long last, unsigned long mask,
			unsigned long flags)
{
	struct vm_area_struct *vma;
	bool has;

	if (mmap_read_lock_killable(current->mm))
		return true;
	vma = find_vma(current->mm, first);
	while (vma && vma->vm_start <= last && (vma->vm_flags & mask) != flags)
		vma = find_vma(current->mm, vma->vm_end);
	has = vma && vma->vm_start <= last;
	mmap_read_unlock(current->mm);
	return has;
}

bool umn_has_hugetlb(unsigned long first, unsigned long last)
{
	return has_mapping(first, last, VM_HUGETLB, VM_HUGETLB);
}

bool umn_is_copy_on_write(unsigned long start, unsigned long pages)
{
	unsigned long flags, at;
	struct leaf leaf;
	bool is_writable;

	if (start >= current->mm->task_size || pages > PTRS_PER_PTE - pte_index(start))
		return true;
	local_irq_save(flags);
	leaf = walk(current->mm, start);
	is_writable = leaf.ptep || leaf.is_huge_writable;
	for (at = 0; leaf.ptep && at < pages; at++)
		is_writable &= !!pte_write(READ_ONCE(leaf.ptep[at]));
	local_irq_restore(flags);
	return !is_writable && has_mapping(start, start + pages * PAGE_SIZE - 1, VM_MAYSHARE, 0);
}
