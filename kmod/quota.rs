// SPDX-License-Identifier: GPL-2.0

//! What each address space and each user holds, over all of their open files. An address space's
//! entry is also where its files find the [`Watcher`] that they share.

use crate::{
    cpus::Cpus,
    forest::{Block, Table},
    settings::Limits,
    sys::{self, Arc, Error, Result, SpinLock},
    watcher::Watcher,
};

/// Who is charged.
#[derive(Clone, Copy)]
pub(crate) enum Holder {
    /// For open files. The number is even, and the same for as long as one of them is open.
    AddressSpace(usize),
    /// For regions.
    User(u32),
}

impl Holder {
    fn key(self) -> u64 {
        match self {
            Self::AddressSpace(id) => id as u64,
            Self::User(id) => (u64::from(id) << 1) | 1,
        }
    }
}

#[derive(Default)]
struct Held {
    amount: usize,
    /// Only an address space has one.
    watcher: Option<Arc<Watcher>>,
}

/// The module's one piece of state that all files share.
pub(crate) struct Quotas {
    pub(crate) limits: Limits,
    pub(crate) cpus: Arc<Cpus>,
    /// By the key of each holder that has anything.
    held: SpinLock<Table<Held>>,
}

impl Quotas {
    pub(crate) fn new(limits: Limits) -> Result<Arc<Self>> {
        sys::shared(Self {
            limits,
            cpus: sys::shared(Cpus::new()?)?,
            held: SpinLock::new(Table::new())?,
        })
    }

    fn add(&self, holder: Holder, amount: usize) -> Result {
        let limit = match holder {
            Holder::AddressSpace(_) => self.limits.files,
            Holder::User(_) => self.limits.user_regions,
        };
        let sum = |old: usize| {
            old.checked_add(amount)
                .filter(|&sum| sum <= limit)
                .ok_or(Error::ENOSPC)
        };
        loop {
            let mut held = self.held.lock();
            if let Some(entry) = held.get(holder.key()) {
                entry.amount = sum(entry.amount)?;
                return Ok(());
            }
            let (amount, watcher) = (sum(0)?, None);
            if held.insert(holder.key(), Held { amount, watcher }).is_ok() {
                return Ok(());
            }
            drop(held);
            let block = Block::new()?;
            self.held.lock().grow(block);
        }
    }

    fn subtract(&self, holder: Holder, amount: usize) {
        let mut held = self.held.lock();
        let Some(entry) = held.get(holder.key()) else {
            return;
        };
        entry.amount = entry.amount.saturating_sub(amount);
        if entry.amount == 0 {
            let watcher = entry.watcher.take();
            held.remove(holder.key());
            drop(held);
            watcher.inspect(|watcher| watcher.unsubscribe());
        }
    }

    pub(crate) fn held_by(&self, holder: Holder) -> usize {
        let mut held = self.held.lock();
        held.get(holder.key()).map_or(0, |entry| entry.amount)
    }
}

/// A part of a holder's quota, which goes back when this is dropped.
pub(crate) struct Charge {
    quotas: Arc<Quotas>,
    holder: Holder,
    amount: usize,
}

impl Charge {
    /// Fails with `ENOSPC` beyond the holder's limit.
    pub(crate) fn new(quotas: Arc<Quotas>, holder: Holder, amount: usize) -> Result<Self> {
        quotas.add(holder, amount)?;
        Ok(Self {
            quotas,
            holder,
            amount,
        })
    }

    /// The watcher of the address space that is charged. Its first file makes it.
    pub(crate) fn watcher(&self) -> Result<Arc<Watcher>> {
        let (quotas, mut made) = (&*self.quotas, None);
        loop {
            if let Some(entry) = quotas.held.lock().get(self.holder.key()) {
                entry.watcher = entry.watcher.take().or_else(|| made.take());
                if let Some(watcher) = &entry.watcher {
                    return Ok(watcher.clone());
                }
            }
            made = Some(Watcher::new(quotas.limits, quotas.cpus.clone())?);
        }
    }

    pub(crate) fn raise(&mut self, amount: usize) -> Result {
        self.quotas.add(self.holder, amount)?;
        self.amount = self.amount.saturating_add(amount);
        Ok(())
    }

    pub(crate) fn lower(&mut self, amount: usize) {
        self.quotas.subtract(self.holder, amount);
        self.amount = self.amount.saturating_sub(amount);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.quotas.subtract(self.holder, self.amount);
    }
}
