// SPDX-License-Identifier: GPL-2.0
/* Memory, copies to and from the user, and facts about the kernel. */
#include <linux/cred.h>
#include <linux/mm.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "shim.h"

void *umn_alloc(uintptr_t size)
{
	return kmalloc(size, GFP_KERNEL_ACCOUNT);
}

void umn_free(void *memory)
{
	kfree(memory);
}

/*
 * With a constant size, a hardened kernel skips its costly search for the object. These are the
 * sizes of the ABI's types.
 */
#define COPY(copy, to, from, len)           \
	((len) == 8  ? copy(to, from, 8) :  \
	 (len) == 32 ? copy(to, from, 32) : \
	 (len) == 40 ? copy(to, from, 40) : \
	 (len) == 24 ? copy(to, from, 24) : \
	 (len) == 4  ? copy(to, from, 4) : copy(to, from, len))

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

bool umn_is_being_killed(void)
{
	return fatal_signal_pending(current);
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
