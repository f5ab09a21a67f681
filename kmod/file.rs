// SPDX-License-Identifier: GPL-2.0

//! An open `/dev/ummunotify`: checks each call's arguments and caller.

use crate::{
    regions::{Regions, EVENT_SIZE},
    span::Span,
    sys::{
        self,
        counter::CounterPage,
        device::{Device, Readers},
        wait::lock_killable,
        GFP_CHARGED,
    },
    uapi,
    watcher::Watcher,
};
use kernel::{
    fs::file::flags,
    mm::{virt::VmaNew, Mm, MmWithUser},
    new_mutex,
    page::PAGE_SIZE,
    prelude::*,
    seq_file::SeqFile,
    seq_print,
    sync::{aref::ARef, Arc, Mutex},
    task::CurrentTask,
    uaccess::{UserPtr, UserSlice, UserSliceWriter},
};

#[pin_data]
pub(crate) struct OpenFile {
    /// The opener's address space. Not a user count: mm → VMA → file → mm would never be freed.
    mm: ARef<Mm>,
    watcher: Arc<Watcher>,
    /// Faults happen under this mutex, so `mmap` and the fault handler must not take it.
    #[pin]
    regions: Mutex<Regions>,
}

impl OpenFile {
    /// The caller's address space, if it is the opener's.
    fn own_mm<'a>(&self, caller: &'a CurrentTask) -> Result<&'a MmWithUser> {
        let mm = caller.mm().filter(|mm| mm.as_raw() == self.mm.as_raw());
        mm.ok_or(EBADF)
    }

    fn register(&self, mm: &MmWithUser, arg: UserPtr) -> Result {
        let size = size_of::<uapi::RegisterIoctl>();
        let request: uapi::RegisterIoctl = UserSlice::new(arg, size).reader().read()?;
        let mut regions = lock_killable(&self.regions)?;
        // Old Open MPI leaves `flags` uninitialised, and asks for no features.
        if regions.fix_features() != 0 && (request.flags != 0 || request.reserved != 0) {
            return Err(EINVAL);
        }
        let span = requested_span(&request, sys::address_space_end(mm)).ok_or(EINVAL)?;
        let debt = regions.register(mm, span, request.user_cookie)?;
        drop(regions);
        debt.settle(&self.watcher)
    }

    fn count_refusal(&self, error: Error) {
        if error != ERESTARTNOINTR && error != EINTR {
            let report = &mut self.watcher.lock().report;
            report.refused = report.refused.wrapping_add(1);
        }
    }

    /// Copies out events until `out` is full, a LAST has gone, or there are none.
    #[inline]
    fn drain(&self, out: &mut UserSliceWriter) -> Result {
        while out.len() >= EVENT_SIZE {
            let delivered = lock_killable(&self.regions)?.deliver(out)?;
            delivered.debt.settle(&self.watcher)?;
            if delivered.is_over {
                break;
            }
        }
        Ok(())
    }
}

fn requested_span(request: &uapi::RegisterIoctl, address_space_end: usize) -> Option<Span> {
    let start = usize::try_from(request.start).ok()?;
    let end = usize::try_from(request.end).ok()?;
    if start >= address_space_end {
        return None;
    }
    // One old client passes an inclusive end.
    Span::new(start, if start == end { start + 1 } else { end })
}

impl Device for OpenFile {
    fn open(open_flags: u32) -> Result<Pin<KBox<Self>>> {
        if open_flags & flags::O_ACCMODE != flags::O_RDONLY {
            return Err(EINVAL);
        }
        let mm: ARef<Mm> = ARef::from(&**current!().mm().ok_or(EINVAL)?);
        let watcher = Watcher::new()?;
        let regions = Regions::new(watcher.clone());
        KBox::pin_init(
            pin_init!(Self {
                mm,
                watcher,
                regions <- new_mutex!(regions),
            }),
            GFP_CHARGED,
        )
    }

    #[inline]
    fn ioctl(&self, command: u32, arg: UserPtr) -> Result {
        let caller = current!();
        let mm = self.own_mm(caller)?;
        match command {
            uapi::REGISTER_REGION => self
                .register(mm, arg)
                .inspect_err(|error| self.count_refusal(*error)),
            uapi::UNREGISTER_REGION => {
                let cookie: u64 = UserSlice::new(arg, size_of::<u64>()).reader().read()?;
                lock_killable(&self.regions)?.unregister(cookie)
            }
            uapi::EXCHANGE_FEATURES => {
                let (mut request, reply) = UserSlice::new(arg, size_of::<u32>()).reader_writer();
                let wanted: u32 = request.read()?;
                lock_killable(&self.regions)?.exchange_features(wanted, reply)
            }
            _ => Err(ENOTTY),
        }
    }

    fn read(&self, mut out: UserSliceWriter, open_flags: u32) -> Result<usize> {
        self.own_mm(current!())?;
        if out.len() < EVENT_SIZE {
            return Err(EINVAL);
        }
        let room = out.len();
        loop {
            match self.drain(&mut out) {
                // Events that were copied count, unless we were killed before their wait ended.
                Err(error) if error == EINTR || out.len() == room => return Err(error),
                _ if out.len() < room => return Ok(room - out.len()),
                _ => {}
            }
            if open_flags & flags::O_NONBLOCK != 0 {
                return Err(EAGAIN);
            }
            self.watcher.readers.wait_until(|| self.is_readable())?;
        }
    }

    fn check_mmap(&self, vma: &VmaNew, page_offset: usize) -> Result {
        self.own_mm(current!())?;
        let len = vma.end().wrapping_sub(vma.start());
        if !sys::is_map_shared(vma) || page_offset != 0 || len != PAGE_SIZE {
            return Err(EINVAL);
        }
        Ok(())
    }

    fn counter(&self) -> &CounterPage {
        &self.watcher.counter
    }

    fn readers(&self) -> &Readers {
        &self.watcher.readers
    }

    fn is_readable(&self) -> bool {
        self.watcher.is_readable()
    }

    fn show_fdinfo(&self, out: &SeqFile) {
        let state = self.watcher.lock();
        let lines = [
            ("regions", state.queue.len() as u64),
            ("max-regions", crate::max_regions() as u64),
            ("pending", state.queue.pending() as u64),
            ("counter", state.queue.counter()),
            ("features", u64::from(state.report.features)),
            ("hits-unmapped", state.report.unmapped),
            ("hits-replaced", state.report.replaced),
            ("hits-filtered", state.report.filtered),
            ("refused", state.report.refused),
        ];
        drop(state);
        for (key, value) in lines {
            seq_print!(out, "ummunotify-{}:\t{}\n", key, value);
        }
    }
}
