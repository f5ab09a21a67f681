// SPDX-License-Identifier: GPL-2.0
/*
 * What both builds need of the kernel's inline functions and macros, which Rust cannot call.
 * helpers.rs says what each does.
 */
#include <linux/compat.h>
#include <linux/fs.h>
#include <linux/hugetlb_inline.h>
#include <linux/jiffies.h>
#include <linux/mm.h>
#include <linux/mman.h>
#include <linux/mmu_notifier.h>
#include <linux/pagemap.h>
#include <linux/random.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/siphash.h>
#include <linux/userfaultfd_k.h>

#include <asm/syscall.h>
#include <asm/unistd.h>

#include "../../uapi/include/linux/ummunotify.h"

u32 umn_cpu_count(void);
u32 umn_this_cpu(void);
u64 umn_tick(void);
void umn_await_notifiers(void);
bool umn_is_current(struct mm_struct *mm);
bool umn_is_housekeeping(void);
u32 umn_own_cause(unsigned long address);
u32 umn_interrupt(void);
u32 umn_disguise(unsigned long salt, u64 secret);
u64 umn_digest(struct mm_struct *mm, unsigned long start, unsigned long pages);
void umn_map_again(unsigned long start, unsigned long pages);
bool umn_has_hugetlb(unsigned long first, unsigned long last);

u32 umn_cpu_count(void)
{
	return nr_cpu_ids;
}

u32 umn_this_cpu(void)
{
	return raw_smp_processor_id();
}

u64 umn_tick(void)
{
	return jiffies;
}

void umn_await_notifiers(void)
{
	mmu_notifier_synchronize();
}

bool umn_is_current(struct mm_struct *mm)
{
	return current->mm == mm;
}

bool umn_is_housekeeping(void)
{
	return current->flags & (PF_MEMALLOC | PF_KTHREAD);
}

u32 umn_own_cause(unsigned long address)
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
	case __NR_process_madvise:
		return UMMUNOTIFY_CAUSE_DISCARD;
	case __NR_truncate:
	case __NR_ftruncate:
	case __NR_fallocate:
	case __NR_openat:
		return UMMUNOTIFY_CAUSE_FILE;
	default:
		return UMMUNOTIFY_CAUSE_OTHER_CALL;
	}
}

u32 umn_interrupt(void)
{
	/* A blocked signal would arrive somewhere else, and accuse that. */
	if (sigismember(&current->blocked, SIGURG) || send_sig(SIGURG, current, 1))
		return 0;
	return task_pid_vnr(current);
}

u32 umn_disguise(unsigned long salt, u64 secret)
{
	static u64 words[2];
	siphash_key_t key;
	size_t at;

	/* The first caller's choice of each word stands. */
	for (at = 0; at < ARRAY_SIZE(words); at++)
		while (!(key.key[at] = READ_ONCE(words[at])))
			cmpxchg64(&words[at], 0, get_random_u64());
	return siphash_2u64(salt, secret, &key);
}

/* What a walk gives in place of a digest: a page has no entry, or one that maps no ordinary page. */
#define EMPTY 0
#define UNUSUAL 1

/* Each step is a bijection, so a change of one frame always shows. */
static u64 absorb(u64 digest, u64 physical)
{
	return rol64((digest ^ physical) * 0x9e3779b97f4a7c15, 29);
}

static u64 absorb_huge(u64 digest, unsigned long frame, unsigned long pages)
{
	if (!pfn_valid(frame))
		return UNUSUAL;
	while (pages--)
		digest = absorb(digest, PFN_PHYS(frame++));
	return digest;
}

static u64 absorb_table(u64 digest, pte_t *ptep, unsigned long pages)
{
	pte_t *end = ptep + pages;

#ifdef CONFIG_X86
	/* pte_pfn() costs three times as much, for the sake of entries that are rare. */
	u64 mask = PTE_PFN_MASK;

	for (; ptep < end; ptep++) {
		u64 entry = READ_ONCE(ptep->pte);

		if ((entry - _PAGE_PRESENT) & (_PAGE_PRESENT | _PAGE_SPECIAL))
			break;
		digest = absorb(digest, entry & mask);
	}
#endif
	for (; ptep < end; ptep++) {
		pte_t pte = READ_ONCE(*ptep);

		if (!pte_present(pte) || pte_special(pte))
			return pte_none(pte) ? EMPTY : UNUSUAL;
		digest = absorb(digest, PFN_PHYS(pte_pfn(pte)));
	}
	return digest;
}

/* It reads the tables as get_user_pages_fast() does: with interrupts off, and each entry once. */
static u64 walk(struct mm_struct *mm, unsigned long address, unsigned long pages)
{
	pgd_t *pgdp = pgd_offset(mm, address), pgd = READ_ONCE(*pgdp);
	u64 digest = address;
	p4d_t *p4dp, p4d;
	pud_t *pudp, pud;
	pmd_t pmd;

	if (pgd_none(pgd))
		return EMPTY;
	p4dp = p4d_offset_lockless(pgdp, pgd, address);
	p4d = READ_ONCE(*p4dp);
	if (p4d_none(p4d))
		return EMPTY;
	pudp = pud_offset_lockless(p4dp, p4d, address);
	pud = READ_ONCE(*pudp);
	if (!pud_present(pud))
		return pud_none(pud) ? EMPTY : UNUSUAL;
	if (pud_leaf(pud))
		return absorb_huge(digest, pud_pfn(pud) + ((address & ~PUD_MASK) >> PAGE_SHIFT), pages);
	pmd = READ_ONCE(*pmd_offset_lockless(pudp, pud, address));
	if (!pmd_present(pmd))
		return pmd_none(pmd) ? EMPTY : UNUSUAL;
	if (pmd_leaf(pmd))
		return absorb_huge(digest, pmd_pfn(pmd) + ((address & ~PMD_MASK) >> PAGE_SHIFT), pages);
	if (pmd_bad(pmd))
		return UNUSUAL;
	return absorb_table(digest, pte_offset_kernel(&pmd, address), pages);
}

static u64 walk_safely(struct mm_struct *mm, unsigned long start, unsigned long pages)
{
	unsigned long flags;
	u64 digest;

	if (start >= mm->task_size || pages > PTRS_PER_PTE - pte_index(start))
		return EMPTY;
	local_irq_save(flags);
	digest = walk(mm, start, pages);
	local_irq_restore(flags);
	return digest;
}

u64 umn_digest(struct mm_struct *mm, unsigned long start, unsigned long pages)
{
	u64 digest = walk_safely(mm, start, pages);

	return digest == UNUSUAL ? EMPTY : digest;
}

/* Whether a fault at `address` would find a page that exists already, and wait for no user. */
static bool can_come_back(unsigned long address, bool has_an_entry)
{
	struct vm_area_struct *vma;
	bool can = false;
	loff_t offset;

	if (mmap_read_lock_killable(current->mm))
		return false;
	vma = find_vma(current->mm, address);
	if (vma && vma->vm_start <= address && !userfaultfd_armed(vma) && !is_vm_hugetlb_page(vma)) {
		offset = ((loff_t)vma->vm_pgoff << PAGE_SHIFT) + (address - vma->vm_start);
		can = has_an_entry ||
		      (vma->vm_file && filemap_range_has_page(vma->vm_file->f_mapping, offset, offset));
	}
	mmap_read_unlock(current->mm);
	return can;
}

void umn_map_again(unsigned long start, unsigned long pages)
{
	struct page *page;

	for (; pages--; start += PAGE_SIZE) {
		u64 found = walk_safely(current->mm, start, 1);

		if (found != EMPTY && found != UNUSUAL)
			continue;
		if (!can_come_back(start, found == UNUSUAL) || get_user_pages_fast(start, 1, 0, &page) != 1)
			return;
		put_page(page);
	}
}

bool umn_has_hugetlb(unsigned long first, unsigned long last)
{
	struct vm_area_struct *vma;
	bool has;

	if (mmap_read_lock_killable(current->mm))
		return true;
	vma = find_vma(current->mm, first);
	while (vma && vma->vm_start <= last && !is_vm_hugetlb_page(vma))
		vma = find_vma(current->mm, vma->vm_end);
	has = vma && vma->vm_start <= last;
	mmap_read_unlock(current->mm);
	return has;
}
