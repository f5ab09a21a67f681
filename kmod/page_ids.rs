// SPDX-License-Identifier: GPL-2.0

//! Gives a client a number for each of its pages, by which it can later tell exactly which changed.
//!
//! An id is part of the page's digest, which `sys/frames.c` takes under a key of the address space's own.
//! It shows that a page is the same as before, and nothing else about its frame.

use crate::{
    frames::Frames,
    sys::{self, user::Writer, Caller, Error, Key, Result},
    uapi::{self, IdentifyIoctl},
};

/// How many pages one call may ask about.
const MOST_PAGES: usize = 512;

pub(crate) fn identify(caller: &Caller<'_>, key: &Key, request: &IdentifyIoctl) -> Result {
    let (start, pages) = (
        caller.untagged(request.start as usize),
        request.pages as usize,
    );
    if pages > MOST_PAGES || start & sys::page_size().wrapping_sub(1) != 0 {
        return Err(Error::EINVAL);
    }
    let mut out = Writer::new(request.ids as usize, pages.wrapping_mul(size_of::<u32>()));
    for page in 0..pages {
        let address = start.saturating_add(page.wrapping_mul(sys::page_size()));
        out.write(&match Frames::at(caller, key, address, 1) {
            Frames::Digest(digest) => (digest as u32).max(uapi::PAGE_ID_UNKNOWN + 1),
            Frames::Absent => uapi::PAGE_ID_NONE,
            Frames::Unknown => uapi::PAGE_ID_UNKNOWN,
        })?;
    }
    Ok(())
}
