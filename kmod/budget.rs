// SPDX-License-Identifier: GPL-2.0

//! Bounds the work that the notifier does in someone's call.
//!
//! One call can invalidate a page in any number of mappings, and hold a lock all the while that other
//! users need, such as a file's `i_mmap_rwsem`. The notifier cannot tell which locks are held, so one
//! rule covers every caller:
//!
//! **Each invalidation may do a small, fixed amount of work. Anything more is paid from a budget that is
//! renewed about every 20 ms. What the budget does not cover is left to the owner's `read`.**
//!
//! An address space has a budget for its own calls, which nobody else can spend. Each CPU has one for
//! all other calls. Running out never costs a region that the invalidation does not overlap: see
//! [`crate::deferred`].

use crate::{cpus::Cpus, settings::Limits, sys, sys::PageTables};
use core::{
    cell::Cell,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

/// How many pages are recorded for the work of marking one region.
const PAGES_FOR_A_MARK: usize = 8;

/// The work that has been paid for in the present period. A race can lose a little of it.
#[derive(Default)]
pub(crate) struct Budget {
    spent: AtomicUsize,
    period: AtomicU64,
}

impl Budget {
    /// Returns what has been spent with `marks` more, whether or not that is too much.
    fn spend(&self, marks: usize) -> usize {
        let now = sys::budget_period();
        let is_current = self.period.load(Relaxed) == now;
        let before = if is_current {
            self.spent.load(Relaxed)
        } else {
            0
        };
        let spent = before.saturating_add(marks);
        self.period.store(now, Relaxed);
        self.spent.store(spent, Relaxed);
        spent
    }
}

/// Whose budgets an address space's invalidations are paid from.
pub(crate) struct Budgets {
    pub(crate) limits: Limits,
    pub(crate) cpus: sys::Arc<Cpus>,
    pub(crate) own: Budget,
}

impl Budgets {
    /// Returns whether the caller's budget covers `marks`.
    #[cold]
    pub(crate) fn pay(&self, tables: PageTables<'_>, marks: usize) -> bool {
        let budget = match tables.are_foreign() {
            true => self.cpus.budget(),
            false => Some(&self.own),
        };
        budget.is_some_and(|budget| budget.spend(marks) <= self.limits.budget)
    }

    /// How many more regions an invalidation may mark, once it has marked `done`. Each grant is three
    /// times that, so that one invalidation asks only a few times.
    #[cold]
    #[inline(never)]
    pub(crate) fn more_marks(&self, tables: PageTables<'_>, done: usize) -> usize {
        let marks = done.saturating_mul(3);
        let marks = marks.min(self.limits.most_marks.saturating_sub(done));
        if marks > 0 && self.pay(tables, marks) {
            return marks;
        }
        0
    }
}

/// How many pages one invalidation has recorded.
pub(crate) struct Allowance<'a> {
    pub(crate) budgets: &'a Budgets,
    pub(crate) tables: PageTables<'a>,
    pub(crate) pages: Cell<usize>,
}

impl Allowance<'_> {
    /// The most that it could still record.
    pub(crate) fn most_pages(&self) -> usize {
        let most = self.budgets.limits.most_pages;
        most.saturating_sub(self.pages.get())
    }

    pub(crate) fn take_pages(&self, pages: usize) -> Option<()> {
        let total = self.pages.get().saturating_add(pages);
        let is_free = total <= self.budgets.limits.free_pages;
        let marks = pages / PAGES_FOR_A_MARK;
        let is_allowed =
            pages <= self.most_pages() && (is_free || self.budgets.pay(self.tables, marks));
        is_allowed.then(|| self.pages.set(total))
    }
}
