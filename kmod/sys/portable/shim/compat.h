/* SPDX-License-Identifier: GPL-2.0 */
/* What the shim does about each difference that features.c finds. */
#ifndef UMMUNOTIFY_COMPAT_H
#define UMMUNOTIFY_COMPAT_H

#include <linux/linkage.h>

#include "found-features.h"

#ifndef HAVE_NOTIFIER_EVENTS
#error "This kernel's MMU notifiers are too old for ummunotify. Use Linux 5.10, RHEL 8.6 or later."
#endif

#ifndef HAVE_STREAM_OPEN
#define stream_open nonseekable_open
#endif

#ifdef HAVE_ARGUMENT_COUNT
#define syscall_get_arguments(task, regs, args) syscall_get_arguments(task, regs, 0, 6, args)
#endif

/* A kernel that guards against straight-line speculation has it, with an int3 after the return. */
#ifndef ASM_RET
#define ASM_RET "ret"
#endif

#ifdef HAVE_KMEMCG_PAGE_TYPE
#define GFP_MAPPABLE GFP_KERNEL
#else
#define GFP_MAPPABLE GFP_KERNEL_ACCOUNT
#endif

#if defined(HAVE_ANON_EXCLUSIVE) || defined(HAVE_COPY_ON_READ)
#define COPIES_PROTECTED_PINS false
#else
#define COPIES_PROTECTED_PINS true
#endif

#ifndef HAVE_VM_FLAGS_SET
#define vm_flags_set(vma, bits) ((vma)->vm_flags |= (bits))
#define vm_flags_clear(vma, bits) ((vma)->vm_flags &= ~(bits))
#endif

#endif
