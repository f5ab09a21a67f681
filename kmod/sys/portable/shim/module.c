// SPDX-License-Identifier: GPL-2.0
/* Loading and unloading: the parameters, the device, and what modinfo shows. */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>

#include "shim.h"

/* The Rust object always returns through this thunk, which a kernel without the mitigation lacks. */
#if defined(CONFIG_X86_64) && !defined(CONFIG_RETHUNK) && !defined(CONFIG_MITIGATION_RETHUNK)
asm(".pushsection .text\n"
    ".globl __x86_return_thunk\n"
    ".type __x86_return_thunk, @function\n"
    "__x86_return_thunk: " ASM_RET "\n"
    ".size __x86_return_thunk, . - __x86_return_thunk\n"
    ".popsection");
#endif

static struct umn_settings settings = {
	.max_regions = 4194304,
	.in_flight_slots = 128,
	.max_files = 1024,
};

module_param_named(max_regions, settings.max_regions, uint, 0);
MODULE_PARM_DESC(max_regions, "Most regions on one open file (default 4194304)");
module_param_named(in_flight_slots, settings.in_flight_slots, uint, 0);
MODULE_PARM_DESC(in_flight_slots,
		 "Concurrent invalidations told apart per process (default 128, at most 1024)");
module_param_named(max_files, settings.max_files, uint, 0);
MODULE_PARM_DESC(max_files, "Most open files for one address space (default 1024, at most 65536)");
module_param_named(max_user_regions, settings.max_user_regions, uint, 0);
MODULE_PARM_DESC(max_user_regions,
		 "Most regions for one user (default 0: what fits in an eighth of memory)");

struct umn_module *umn_shared;

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "ummunotify",
	.fops = &umn_file_ops,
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
	umn_shared = umn_rs_load(&settings, totalram_pages() << PAGE_SHIFT);
	if (!umn_shared)
		return -ENOMEM;
	status = misc_register(&device);
	if (status)
		umn_rs_unload(umn_shared);
	return status;
}

static void __exit ummunotify_exit(void)
{
	misc_deregister(&device);
	umn_wait_for_links();
	umn_rs_unload(umn_shared);
}

module_init(ummunotify_init);
module_exit(ummunotify_exit);
MODULE_AUTHOR("The ummunotify developers");
MODULE_DESCRIPTION("Userspace notification of changes to a process's pages");
MODULE_LICENSE("GPL");
MODULE_VERSION(UMMUNOTIFY_VERSION);
MODULE_INFO(build, "portable");
