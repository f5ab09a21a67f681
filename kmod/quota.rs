// SPDX-License-Identifier: GPL-2.0

//! What each address space and each user holds, over all of their open files.

use crate::{
    cpus::Cpus,
    forest::{Block, Forest},
    settings::Limits,
    span::Span,
    sys::{self, Arc, Error, Result, SpinLock},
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

/// The module's one piece of state that all files share.
pub(crate) struct Quotas {
    pub(crate) limits: Limits,
    pub(crate) cpus: Arc<Cpus>,
    /// By the key of each holder that has anything. The spans are not used.
    held: SpinLock<Forest<usize>>,
}

impl Quotas {
    pub(crate) fn new(limits: Limits) -> Result<Arc<Self>> {
        sys::shared(Self {
            limits,
            cpus: sys::shared(Cpus::new()?)?,
            held: SpinLock::new(Forest::new())?,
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
            if let Some(mut entry) = held.get(holder.key()) {
                *entry.value() = sum(*entry.value())?;
                return Ok(());
            }
            if held.insert(holder.key(), Span::default(), sum(0)?).is_ok() {
                return Ok(());
            }
            drop(held);
            let block = Block::new()?;
            self.held.lock().grow(block);
        }
    }

    fn subtract(&self, holder: Holder, amount: usize) {
        let mut held = self.held.lock();
        let left = held.get(holder.key()).map(|mut entry| {
            *entry.value() = entry.value().saturating_sub(amount);
            *entry.value()
        });
        if left == Some(0) {
            held.remove(holder.key());
        }
    }

    pub(crate) fn held_by(&self, holder: Holder) -> usize {
        self.held
            .lock()
            .get(holder.key())
            .map_or(0, |mut entry| *entry.value())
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
