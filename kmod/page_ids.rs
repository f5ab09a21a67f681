// SPDX-License-Identifier: GPL-2.0

//! Gives a client a number for each of its pages, by which it can later tell exactly which changed.
//!
//! An id is a keyed hash of the address space, the address and the frame. It shows that a page is the
//! same as before, as a certain region does, and nothing about the frame.

use crate::{
    sys::{self, user::Writer, Caller, Error, Result},
    uapi::IdentifyIoctl,
};

/// How many pages one call may ask about.
const MOST_PAGES: usize = 512;

/// `space` tells the caller's address space from all others.
pub(crate) fn identify(caller: &Caller<'_>, space: usize, request: &IdentifyIoctl) -> Result {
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
        let digest = caller.tables().digest(address, 1).or_else(|| {
            caller.map_again(address, 1);
            caller.tables().digest(address, 1)
        });
        out.write(&digest.map_or(0, |digest| sys::disguise(space, digest.get()).max(1)))?;
    }
    Ok(())
}
