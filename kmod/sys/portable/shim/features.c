// SPDX-License-Identifier: GPL-2.0
/*
 * Every difference between kernels that the shim knows of. A version number cannot tell them, since
 * distributions backport: RHEL 9's "5.14" has much of 6.x. So scripts/probe-kernel compiles this
 * file once for each PROBE_NAME, and defines HAVE_NAME if that works.
 */
#include <linux/fs.h>
#include <linux/mm.h>
#include <linux/mmu_notifier.h>

#include <asm/syscall.h>

long probe(void *pointer);
long probe(void *pointer)
{
#if defined(PROBE_NOTIFIER_EVENTS)
	/* Linux 5.2: an invalidation says what kind it is. */
	return ((struct mmu_notifier_range *)pointer)->event;
#elif defined(PROBE_RANGE_VMA)
	/* Until Linux 6.3: it also names its mapping. */
	return !((struct mmu_notifier_range *)pointer)->vma;
#elif defined(PROBE_STREAM_OPEN)
	/* Linux 5.1: a file can do without a position. */
	return stream_open(pointer, pointer);
#elif defined(PROBE_ARGUMENT_COUNT)
	/* Until Linux 5.1: the caller says which arguments it wants. */
	syscall_get_arguments(pointer, pointer, 0, 6, pointer);
#elif defined(PROBE_KMEMCG_PAGE_TYPE)
	/* Until Linux 5.11: a charged page has a type, and so cannot be mapped. */
	__SetPageKmemcg(pointer);
#elif defined(PROBE_ANON_EXCLUSIVE)
	/* Linux 5.19: a store never copies a pinned page. */
	return PageAnonExclusive(pointer);
#elif defined(PROBE_COPY_ON_READ)
	/*
	 * RHEL 8.7 to 9.1 reach the same end in their own way: a store copies only a page that is mapped
	 * twice, and both pinning and fork see to it that a pinned one is not.
	 */
	return gup_must_unshare_irqsafe(0, pointer, false);
#elif defined(PROBE_VM_FLAGS_SET)
	/* Linux 6.3: a VMA's flags are changed through functions. */
	vm_flags_set(pointer, 0);
#endif
	return 0;
}
