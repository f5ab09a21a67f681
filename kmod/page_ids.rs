// SPDX-License-Identifier: GPL-2.0

//! Gives a client a number for each of its pages, by which it can later tell exactly which changed.
//!
//! An id is part of the page's hash, which `sys/frames.c` takes under a key of the address space's own.
//! It shows that a page is the same as before, and nothing else about its frame.

use crate::{
    sys::{self, user::Writer, Caller, Error, Key, Result},
    uapi::{self, IdentifyIoctl},
};

/// How many pages one call may ask about.
const MOST_PAGES: usize = 512;

/// How many ids are made and copied out together.
const BATCH: usize = 32;

pub(crate) fn identify(caller: &Caller<'_>, key: &Key, request: &IdentifyIoctl) -> Result {
    let (start, pages) = (
        caller.untagged(request.start as usize),
        request.pages as usize,
    );
    if pages > MOST_PAGES || start & sys::page_size().wrapping_sub(1) != 0 {
        return Err(Error::EINVAL);
    }
    let mut out = Writer::new(request.ids as usize, pages.wrapping_mul(size_of::<u32>()));
    let mut address = start;
    while out.len() > 0 {
        let (mut hashes, wanted) = ([0; BATCH], out.len() / size_of::<u32>());
        let room = hashes.get_mut(..wanted.min(BATCH)).unwrap_or_default();
        let mut found = caller.hash_pages(key, address, room);
        let is_absent = found == 0 && caller.find_absent_page(address, 1);
        if found == 0 && !is_absent {
            // That may have mapped it again.
            found = caller.hash_pages(key, address, room);
        }
        let ids = hashes.map(|hash| (hash as u32).max(uapi::PAGE_ID_UNKNOWN + 1));
        match found {
            0 if is_absent => out.write(&uapi::PAGE_ID_NONE)?,
            0 => out.write(&uapi::PAGE_ID_UNKNOWN)?,
            _ => out.write_all(ids.get(..found).ok_or(Error::EINVAL)?)?,
        }
        address = address.saturating_add(found.max(1).wrapping_mul(sys::page_size()));
    }
    Ok(())
}
