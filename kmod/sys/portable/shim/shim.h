/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The C files in this folder give the portable build its kernel. They own every kernel structure
 * and function pointer, and decide nothing. boundary.h has the contract of each function that
 * crosses to or from Rust, and this file has what they share among themselves.
 */
#ifndef UMMUNOTIFY_SHIM_H
#define UMMUNOTIFY_SHIM_H

#include <linux/fs.h>

#include "../boundary.h"
#include "compat.h"

/* What all open files share, from loading until unloading. */
extern struct umn_module *umn_shared;

extern const struct file_operations umn_file_ops;

/* Waits until the kernel has made its last call for every link, all of which have been put. */
void umn_wait_for_links(void);

#endif
