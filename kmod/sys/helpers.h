/* SPDX-License-Identifier: GPL-2.0 */
/* What helpers.c and frames.c provide to both builds. helpers.rs says what each does. */
#ifndef UMMUNOTIFY_HELPERS_H
#define UMMUNOTIFY_HELPERS_H

#include <linux/mm_types.h>
#include <linux/siphash.h>

u32 umn_cpu_count(void);
u32 umn_this_cpu(void);
u64 umn_budget_period(void);
bool umn_is_current(struct mm_struct *mm);
bool umn_is_housekeeping(void);
u32 umn_own_cause(unsigned long address, unsigned long start, unsigned long end);
u32 umn_signal_caller(void);

void umn_new_key(siphash_key_t *key);
bool umn_digest(struct mm_struct *mm, const siphash_key_t *key, unsigned long start,
		unsigned long pages, u64 *digest);
unsigned long umn_hash_pages(const siphash_key_t *key, unsigned long start, unsigned long pages,
			     u64 *hashes);
bool umn_find_absent_page(unsigned long start, unsigned long pages);
bool umn_is_copy_on_write(unsigned long start, unsigned long pages);
bool umn_has_hugetlb(unsigned long first, unsigned long last);

#endif
