// SPDX-License-Identifier: GPL-2.0

//! An open `/dev/ummunotify`: checks each call's arguments and caller.

use crate::{
    regions::{Regions, EVENT_SIZE},
    settings::Settings,
    sys::{
        user::{self, Writer},
        AddressSpace, Arc, Caller, Error, Mutex, Outlet, Result,
    },
    uapi,
    watcher::Watcher,
};
use core::ffi::CStr;

/// It is dropped when its last descriptor and mapping have gone.
pub(crate) struct OpenFile {
    opener: AddressSpace,
    settings: Settings,
    watcher: Arc<Watcher>,
    /// Faults happen under this mutex, so `mmap` and the fault handler must not take it.
    regions: Mutex<Regions>,
}

impl OpenFile {
    pub(crate) fn open(
        settings: Settings,
        outlet: Arc<Outlet>,
        is_read_only: bool,
    ) -> Result<Self> {
        let opener = AddressSpace::current().filter(|_| is_read_only);
        let opener = opener.ok_or(Error::EINVAL)?;
        let watcher = Watcher::new(outlet, settings.in_flight_slots as usize)?;
        Ok(Self {
            opener,
            settings,
            regions: Mutex::new(Regions::new(watcher.clone()))?,
            watcher,
        })
    }

    /// Refuses every address space but the opener's.
    #[inline]
    fn caller(&self) -> Result<Caller<'_>> {
        self.opener.caller().ok_or(Error::EBADF)
    }

    /// 32-bit callers come here too, so arguments must be pointers to data of one layout.
    #[inline]
    pub(crate) fn ioctl(&self, command: u32, arg: usize) -> Result {
        let caller = self.caller()?;
        match command {
            uapi::REGISTER_REGION => self
                .register(&caller, arg)
                .inspect_err(|error| self.count_refusal(*error)),
            uapi::UNREGISTER_REGION => {
                let cookie = user::read(arg)?;
                self.regions.lock()?.unregister(cookie)
            }
            uapi::EXCHANGE_FEATURES => {
                let (wanted, reply) = (user::read(arg)?, Writer::new(arg, size_of::<u32>()));
                self.regions.lock()?.exchange_features(wanted, reply)
            }
            _ => Err(Error::ENOTTY),
        }
    }

    #[inline]
    fn register(&self, caller: &Caller<'_>, arg: usize) -> Result {
        let (request, limit) = (user::read(arg)?, self.settings.max_regions as usize);
        let debt = self.regions.lock()?.register(caller, &request, limit)?;
        debt.settle(&self.watcher)
    }

    fn count_refusal(&self, error: Error) {
        if error != Error::ERESTARTNOINTR && error != Error::EINTR {
            let report = &mut self.watcher.lock().report;
            report.refused = report.refused.wrapping_add(1);
        }
    }

    #[inline]
    pub(crate) fn read(&self, mut out: Writer, may_block: bool) -> Result<usize> {
        self.caller()?;
        if out.len() < EVENT_SIZE {
            return Err(Error::EINVAL);
        }
        let room = out.len();
        loop {
            match self.drain(&mut out) {
                // Events that were copied count, unless we were killed before their wait ended.
                Err(error) if error == Error::EINTR || out.len() == room => return Err(error),
                _ if out.len() < room => return Ok(room - out.len()),
                _ => {}
            }
            if !may_block {
                return Err(Error::EAGAIN);
            }
            self.watcher.outlet.wait_until(|| self.is_readable())?;
        }
    }

    /// Copies out events until `out` is full, a LAST has gone, or there are none.
    #[inline]
    fn drain(&self, out: &mut Writer) -> Result {
        while out.len() >= EVENT_SIZE {
            let delivered = self.regions.lock()?.deliver(out)?;
            delivered.debt.settle(&self.watcher)?;
            if delivered.is_over {
                break;
            }
        }
        Ok(())
    }

    /// Allows or refuses a read-only mapping of the counter. Both sizes are in pages.
    pub(crate) fn check_mmap(&self, offset: usize, pages: usize, is_shared: bool) -> Result {
        self.caller()?;
        if !is_shared || offset != 0 || pages != 1 {
            return Err(Error::EINVAL);
        }
        Ok(())
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.watcher.is_readable()
    }

    /// Calls `show` with the key and the value of each line of fdinfo.
    pub(crate) fn fdinfo(&self, mut show: impl FnMut(&CStr, u64)) {
        let state = self.watcher.lock();
        let lines = [
            (c"regions", state.queue.len() as u64),
            (c"max-regions", u64::from(self.settings.max_regions)),
            (c"pending", state.queue.pending() as u64),
            (c"counter", state.queue.counter()),
            (c"features", u64::from(state.features.unwrap_or(0))),
            (c"hits-unmapped", state.report.unmapped),
            (c"hits-replaced", state.report.replaced),
            (c"hits-filtered", state.report.filtered),
            (c"refused", state.report.refused),
        ];
        drop(state);
        for (key, value) in lines {
            show(key, value);
        }
    }
}
