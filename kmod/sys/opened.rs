// SPDX-License-Identifier: GPL-2.0

//! What a kernel's `struct file` points to.

use super::{boxed, Arc, Box, CounterPage, Result};
use crate::{file::OpenFile, quota::Quotas};

/// It lives from `open` until `release`.
pub(super) struct Opened {
    pub(super) file: OpenFile,
    /// The kernel links pollers into this until `release`. Holding it here means that the safe
    /// logic cannot free it early, whatever it does with its own reference.
    pub(super) counter: Arc<CounterPage>,
}

impl Opened {
    pub(super) fn new(quotas: &Arc<Quotas>, is_read_only: bool) -> Result<Box<Self>> {
        /// Many threads and the notifier use a file at once, through raw pointers.
        fn thread_safe<T: Send + Sync>(value: T) -> T {
            value
        }
        let counter = CounterPage::new()?;
        let file = OpenFile::open(quotas, counter.clone(), is_read_only)?;
        boxed(thread_safe(Self { file, counter }))
    }
}
