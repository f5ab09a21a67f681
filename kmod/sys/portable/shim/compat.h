/* SPDX-License-Identifier: GPL-2.0 */
/* What the shim does about each difference that features.c finds. */
#ifndef UMMUNOTIFY_COMPAT_H
#define UMMUNOTIFY_COMPAT_H

#include "found-features.h"

#ifndef HAVE_NOTIFIER_EVENTS
#error "This kernel's MMU notifiers are too old for ummunotify. Use Linux 5.10 or later."
#endif

#ifdef HAVE_KMEMCG_PAGE_TYPE
#define GFP_MAPPABLE GFP_KERNEL
#else
#define GFP_MAPPABLE GFP_KERNEL_ACCOUNT
#endif

#ifdef HAVE_ANON_EXCLUSIVE
#define COPIES_PROTECTED_PINS false
#else
#define COPIES_PROTECTED_PINS true
#endif

#ifndef HAVE_VM_FLAGS_SET
#define vm_flags_set(vma, bits) ((vma)->vm_flags |= (bits))
#define vm_flags_clear(vma, bits) ((vma)->vm_flags &= ~(bits))
#endif

#endif
