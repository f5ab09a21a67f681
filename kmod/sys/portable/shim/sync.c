// SPDX-License-Identifier: GPL-2.0
/* Locks and waits. */
#include <linux/mutex.h>
#include <linux/sched.h>
#include <linux/spinlock.h>
#include <linux/wait.h>

#include "shim.h"

struct spinlock *umn_spin_new(void)
{
	spinlock_t *state_lock = umn_alloc(sizeof(*state_lock));

	if (state_lock)
		spin_lock_init(state_lock);
	return state_lock;
}

void umn_spin_lock(struct spinlock *lock)
{
	spin_lock(lock);
}

void umn_spin_unlock(struct spinlock *lock)
{
	spin_unlock(lock);
}

struct mutex *umn_mutex_new(void)
{
	struct mutex *regions_lock = umn_alloc(sizeof(*regions_lock));

	if (regions_lock)
		mutex_init(regions_lock);
	return regions_lock;
}

int umn_mutex_lock_killable(struct mutex *lock)
{
	return mutex_lock_killable(lock);
}

void umn_mutex_unlock(struct mutex *lock)
{
	mutex_unlock(lock);
}

struct wait_queue_head *umn_queue_new(void)
{
	struct wait_queue_head *queue = umn_alloc(sizeof(*queue));

	if (queue)
		init_waitqueue_head(queue);
	return queue;
}

void umn_queue_wake(struct wait_queue_head *queue)
{
	/* The condition was changed under the lock that waiters take, or before a full barrier. */
	if (waitqueue_active(queue))
		wake_up_all(queue);
}

static_assert(sizeof(struct wait_queue_entry) <= sizeof(struct umn_waiter));

void umn_waiter_init(struct umn_waiter *waiter)
{
	init_wait_entry((struct wait_queue_entry *)waiter, 0);
}

bool umn_waiter_prepare(struct umn_waiter *waiter, struct wait_queue_head *queue, bool is_killable)
{
	return prepare_to_wait_event(queue, (struct wait_queue_entry *)waiter,
				     is_killable ? TASK_KILLABLE : TASK_INTERRUPTIBLE);
}

void umn_waiter_sleep(void)
{
	schedule();
}

void umn_waiter_finish(struct umn_waiter *waiter, struct wait_queue_head *queue)
{
	finish_wait(queue, (struct wait_queue_entry *)waiter);
}
