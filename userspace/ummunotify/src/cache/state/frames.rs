//! The checking mode, which holds each hit against the page frames that were there at its pin.

use crate::{cache::lookup::entry::Id, memory, Error, Result};
use std::{
    collections::HashMap,
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{Mutex, MutexGuard, PoisonError},
};

const ACTION: &str = "read page frames from /proc/self/pagemap";

pub(crate) struct Frames {
    pagemap: File,
    recorded: Mutex<HashMap<Id, Vec<u64>>>,
}

impl Frames {
    /// `setting` is what asked for the mode.
    pub(crate) fn open(setting: &'static str) -> Result<Self> {
        let pagemap = File::open("/proc/self/pagemap").map_err(|error| Error::os(ACTION, error))?;
        let frames = Self { pagemap, recorded: Mutex::default() };
        let stack = (&raw const frames).addr();
        if frames.read(&(stack..stack + 1))? == [0] {
            let expected = "off: the kernel shows page frames only with CAP_SYS_ADMIN";
            return Err(Error::BadSetting { name: setting, value: "on".into(), expected });
        }
        Ok(frames)
    }

    /// The frame of each page of `range`, or 0 where there is none.
    fn read(&self, range: &Range<usize>) -> Result<Vec<u64>> {
        const PRESENT: u64 = 1 << 63;
        const FRAME: u64 = (1 << 55) - 1;
        let pages = range.start / memory::page_size()..range.end.div_ceil(memory::page_size());
        let mut bytes = vec![0; 8 * pages.len()];
        let read = self.pagemap.read_exact_at(&mut bytes, 8 * pages.start as u64);
        read.map_err(|error| Error::os(ACTION, error))?;
        let words = bytes.chunks(8).filter_map(|word| word.try_into().ok()).map(u64::from_ne_bytes);
        Ok(words.map(|word| if word & PRESENT == 0 { 0 } else { word & FRAME }).collect())
    }

    fn recorded(&self) -> MutexGuard<'_, HashMap<Id, Vec<u64>>> {
        self.recorded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    pub(crate) fn record(&self, id: Id, range: &Range<usize>) -> Result<()> {
        let frames = self.read(range)?;
        self.recorded().insert(id, frames);
        Ok(())
    }

    /// Whether every page that was there at the pin still is.
    #[cold]
    pub(crate) fn are_unchanged(&self, id: Id, range: &Range<usize>) -> Result<bool> {
        let now = self.read(range)?;
        let agree =
            |then: &Vec<u64>| then.iter().zip(&now).all(|(then, now)| *then == 0 || then == now);
        Ok(self.recorded().get(&id).is_some_and(agree))
    }
}
