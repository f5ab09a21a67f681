/* SPDX-License-Identifier: GPL-2.0 */

#ifndef UMMUNOTIFY_BOUNDARY_H
#define UMMUNOTIFY_BOUNDARY_H

/* Generated from the Rust files of this folder by `make header`. Do not edit. */

#include <linux/types.h>

struct umn_module;
struct umn_opened;
struct umn_watcher;

/**
 * The kinds of `enum mmu_notifier_event` that we tell apart.
 */
enum umn_kind {
  umn_kind_Unmap,
  umn_kind_ProtectionVma,
  umn_kind_ProtectionPage,
  umn_kind_SoftDirty,
  umn_kind_Other,
};

/**
 * What all files share, from loading until unloading.
 */
struct umn_module;

struct mm_struct;

struct mutex;

struct seq_file;

struct spinlock;

struct umn_counter_page;

struct umn_link;

struct wait_queue_head;

/**
 * What the administrator chose when loading the module.
 */
struct umn_settings {
  uint32_t max_regions;
  uint32_t in_flight_slots;
  uint32_t max_files;
  /**
   * 0 stands for a share of the node's memory.
   */
  uint32_t max_user_regions;
};

/**
 * Room for a `struct wait_queue_entry`.
 */
struct umn_waiter {
  uintptr_t words[8];
};

struct umn_mapping {
  /**
   * `VM_READ` or `VM_WRITE`
   */
  bool is_accessible;
  /**
   * `VM_IO` or `VM_PFNMAP`
   */
  bool is_a_drivers;
};

/**
 * Returns why the module must not load, or null.
 */
const char *umn_rs_objection(const struct umn_settings *settings);

/**
 * `memory` is the node's, in bytes. Returns null if there is none to spare.
 */
struct umn_module *umn_rs_load(const struct umn_settings *settings, uintptr_t memory);

/**
 * # Safety
 *
 * `module` must come from `umn_rs_load`, and must not be used again.
 */
void umn_rs_unload(struct umn_module *module);

int umn_rs_open(const struct umn_module *module, bool is_read_only, struct umn_opened **out);

/**
 * # Safety
 *
 * `opened` must come from `umn_rs_open`, and must not be used again.
 */
void umn_rs_release(struct umn_opened *opened);

void umn_rs_flush(const struct umn_opened *opened);

long umn_rs_ioctl(const struct umn_opened *opened, uint32_t command, uintptr_t arg);

long umn_rs_read(const struct umn_opened *opened, uintptr_t buffer, uintptr_t len, bool may_block);

int umn_rs_check_mmap(const struct umn_opened *opened,
                      uintptr_t offset,
                      uintptr_t pages,
                      bool is_shared);

bool umn_rs_is_readable(const struct umn_opened *opened);

struct umn_counter_page *umn_rs_counter_page(const struct umn_opened *opened);

/**
 * # Safety
 *
 * `out` must be the file that procfs is filling.
 */
void umn_rs_fdinfo(const struct umn_opened *opened, struct seq_file *out);

/**
 * # Safety
 *
 * Only for a notifier of `mm` to call.
 */
void umn_rs_start(const struct umn_watcher *watcher,
                  uintptr_t key,
                  uintptr_t start,
                  uintptr_t end,
                  enum umn_kind kind,
                  struct mm_struct *mm);

void umn_rs_end(const struct umn_watcher *watcher,
                uintptr_t key,
                uintptr_t start,
                uintptr_t end,
                enum umn_kind kind);

/**
 * # Safety
 *
 * `watcher` must be that of a link which is being freed.
 */
void umn_rs_forget(const struct umn_watcher *watcher);

/**
 * The result is aligned for any 8-byte integer, and is not null for a size of 0.
 */
extern void *umn_alloc(uintptr_t size);

/**
 * Frees what `umn_alloc` or a `_new` function returned, if that has no `_free` of its own.
 */
extern void umn_free(void *memory);

/**
 * Both copies take only the size of one of the ABI's types.
 */
extern bool umn_copy_in(uint8_t *to, uintptr_t from, uintptr_t len);

extern bool umn_copy_out(uintptr_t to, const uint8_t *from, uintptr_t len);

extern void umn_reschedule(void);

extern bool umn_is_being_killed(void);

extern uintptr_t umn_pud_size(void);

extern uintptr_t umn_page_size(void);

extern uint32_t umn_current_user(void);

extern void umn_show(struct seq_file *out, const char *key, uint64_t value);

extern struct spinlock *umn_spin_new(void);

extern void umn_spin_lock(struct spinlock *lock);

extern void umn_spin_unlock(struct spinlock *lock);

extern struct mutex *umn_mutex_new(void);

extern int umn_mutex_lock_killable(struct mutex *lock);

extern void umn_mutex_unlock(struct mutex *lock);

extern struct wait_queue_head *umn_queue_new(void);

extern void umn_queue_wake(struct wait_queue_head *queue);

extern void umn_waiter_init(struct umn_waiter *waiter);

/**
 * Returns whether a signal forbids the sleep.
 */
extern bool umn_waiter_prepare(struct umn_waiter *waiter,
                               struct wait_queue_head *queue,
                               bool is_killable);

extern void umn_waiter_sleep(void);

extern void umn_waiter_finish(struct umn_waiter *waiter, struct wait_queue_head *queue);

/**
 * `readers` must outlive the result.
 */
extern struct umn_counter_page *umn_counter_page_new(struct wait_queue_head *readers);

extern void umn_counter_page_free(struct umn_counter_page *counter);

extern uint64_t *umn_counter_page_words(struct umn_counter_page *counter);

/**
 * Sends SIGIO.
 */
extern void umn_counter_page_signal(struct umn_counter_page *counter);

/**
 * Takes a reference to the caller's `mm`. Returns null in a kernel thread.
 */
extern struct mm_struct *umn_mm_grab(void);

extern void umn_mm_drop(struct mm_struct *mm);

/**
 * Returns the end of the user address space if the caller runs in `mm`, and otherwise 0.
 */
extern uintptr_t umn_mm_end_if_current(struct mm_struct *mm);

extern uintptr_t umn_untagged(uintptr_t address);

/**
 * Gives the flags of the caller's mapping at `address`, which are all false if there is none.
 */
extern struct umn_mapping umn_mapping_at(uintptr_t address);

extern bool umn_has_signal(void);

/**
 * `umn_free` frees the result, unless it has been registered.
 */
extern struct umn_link *umn_link_new(const struct umn_watcher *watcher);

/**
 * Registers with the caller's `mm`, with signals blocked meanwhile.
 */
extern int umn_link_register(struct umn_link *link);

/**
 * Ends a registered link. It is freed later, after a call of `umn_rs_forget`.
 */
extern void umn_link_put(struct umn_link *link);

extern void umn_rust_code_can_panic(void);

#endif  /* UMMUNOTIFY_BOUNDARY_H */
