// SPDX-License-Identifier: GPL-2.0

//! An open `/dev/ummunotify`: checks each call's arguments and caller.

use crate::{
    in_flight::Slot,
    owner::{Owner, Progress, EVENT_SIZE},
    page_ids,
    quota::{Charge, Holder, Quotas},
    request::Request,
    settings::REGION_BYTES,
    sys::{
        self,
        user::{self, Writer},
        AddressSpace, Arc, Caller, Error, Mutex, Outlet, Result,
    },
    tally::Tally,
    uapi::{self, RegisterIoctl},
    watcher::Watcher,
};
use core::ffi::CStr;

/// About what a file takes of the kernel's memory, besides its counter's page and its table.
const FILE_BYTES: usize = 4096;

/// It is dropped when its last descriptor and mapping have gone.
pub(crate) struct OpenFile {
    /// It is dropped before `opener`, whose number another address space could then get.
    _slot: Charge,
    opener: AddressSpace,
    user: Holder,
    quotas: Arc<Quotas>,
    watcher: Arc<Watcher>,
    /// Faults happen under this mutex, so `mmap` and the fault handler must not take it.
    owner: Mutex<Owner>,
}

impl OpenFile {
    pub(crate) fn open(
        quotas: &Arc<Quotas>,
        outlet: Arc<Outlet>,
        is_read_only: bool,
    ) -> Result<Self> {
        let opener = AddressSpace::current().filter(|_| is_read_only);
        let opener = opener.ok_or(Error::EINVAL)?;
        let (user, limits) = (Holder::User(sys::current_user()), quotas.limits);
        let bytes = FILE_BYTES + sys::page_size() + limits.in_flight_slots * size_of::<Slot>();
        let space = Holder::AddressSpace(opener.id());
        let slot = Charge::new(quotas.clone(), space, 1)?;
        let is_surplus = quotas.held_by(space) > limits.free_files;
        let charge = Charge::new(quotas.clone(), user, bytes / REGION_BYTES)?;
        let watcher = Watcher::new(outlet, limits, is_surplus, quotas.cpus.clone())?;
        let owner = Mutex::new(Owner::new(watcher.clone(), charge))?;
        Ok(Self {
            _slot: slot,
            opener,
            user,
            quotas: quotas.clone(),
            watcher,
            owner,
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
        match command {
            uapi::REGISTER_REGION => self.register(arg),
            uapi::UNREGISTER_REGION => self.unregister(arg),
            uapi::REPLACE_REGION => self.replace(arg),
            _ => self.other_ioctl(command, arg),
        }
    }

    #[cold]
    #[inline(never)]
    fn other_ioctl(&self, command: u32, arg: usize) -> Result {
        let caller = self.caller()?;
        let may_identify = || self.watcher.lock().features & uapi::FEATURE_IDENTIFY != 0;
        if command == uapi::IDENTIFY_PAGES && may_identify() {
            return page_ids::identify(&caller, self.opener.id(), &user::read(arg)?);
        } else if command != uapi::EXCHANGE_FEATURES {
            return Err(Error::ENOTTY);
        }
        let (wanted, reply) = (user::read(arg)?, Writer::new(arg, size_of::<u32>()));
        self.owner.lock()?.exchange_features(wanted, reply)
    }

    #[inline(never)]
    fn register(&self, arg: usize) -> Result {
        let caller = self.caller()?;
        user::read(arg)
            .and_then(|raw| self.add(&caller, &raw, None))
            .map_err(|error| self.count_refusal(error))
    }

    #[inline(never)]
    fn replace(&self, arg: usize) -> Result {
        let caller = self.caller()?;
        user::read::<uapi::ReplaceIoctl>(arg)
            .and_then(|both| self.add(&caller, &both.region, Some(both.old_cookie)))
            .map_err(|error| self.count_refusal(error))
    }

    #[inline(always)]
    fn add(&self, caller: &Caller<'_>, raw: &RegisterIoctl, old_cookie: Option<u64>) -> Result {
        let (watcher, request) = (&*self.watcher, Request::new(caller, raw, old_cookie));
        if request.is_promising() {
            if let Some(mut state) = watcher.lock_without_mutex() {
                if let Some(debt) = watcher.add(&mut state, &request)? {
                    drop(state);
                    return watcher.settle(debt);
                }
            }
        }
        self.add_under_mutex(*raw, old_cookie)
    }

    #[cold]
    #[inline(never)]
    fn add_under_mutex(&self, raw: RegisterIoctl, old_cookie: Option<u64>) -> Result {
        let caller = self.caller()?;
        let request = Request::new(&caller, &raw, old_cookie);
        let debt = self.owner.lock()?.register(&caller, &request)?;
        self.watcher.settle(debt)
    }

    #[inline(never)]
    fn unregister(&self, arg: usize) -> Result {
        self.caller()?;
        let cookie = user::read(arg)?;
        let Some(mut state) = self.watcher.lock_without_mutex() else {
            return self.unregister_under_mutex(Some(cookie));
        };
        let (was_known, is_sparse) = (state.regions.remove(cookie), state.regions.is_sparse());
        drop(state);
        if was_known && is_sparse {
            return self.unregister_under_mutex(None);
        }
        was_known.then_some(()).ok_or(Error::EINVAL)
    }

    /// With no cookie, it only does what an UNREGISTER has left undone.
    #[cold]
    #[inline(never)]
    fn unregister_under_mutex(&self, cookie: Option<u64>) -> Result {
        let mut owner = self.owner.lock()?;
        let was_known = cookie.is_none_or(|cookie| owner.unregister(cookie));
        owner.shrink();
        was_known.then_some(()).ok_or(Error::EINVAL)
    }

    #[cold]
    fn count_refusal(&self, error: Error) -> Error {
        if error != Error::ERESTARTNOINTR && error != Error::EINTR {
            self.watcher.count(Tally::Refused);
        }
        error
    }

    #[inline]
    pub(crate) fn read(&self, mut out: Writer, may_block: bool) -> Result<usize> {
        let caller = self.caller()?;
        if out.len() < EVENT_SIZE {
            return Err(Error::EINVAL);
        }
        let room = out.len();
        loop {
            match self.drain(&caller, &mut out) {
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
    fn drain(&self, caller: &Caller<'_>, out: &mut Writer) -> Result {
        let mut progress = Progress::default();
        while out.len() >= EVENT_SIZE {
            let delivered = self.owner.lock()?.deliver(caller, out, &mut progress)?;
            self.watcher.settle(delivered.debt)?;
            if delivered.is_over {
                break;
            }
            progress.check(caller)?;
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

    /// Hears that one of the file's descriptors has been closed, in any process.
    pub(crate) fn flush(&self) {
        self.watcher.note_close();
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.watcher.is_readable()
    }

    /// Calls `show` with the key and the value of each line of fdinfo.
    pub(crate) fn fdinfo(&self, mut show: impl FnMut(&CStr, u64)) {
        let limits = self.quotas.limits;
        let files = self.quotas.held_by(Holder::AddressSpace(self.opener.id()));
        let user_regions = self.quotas.held_by(self.user);
        let tallies = &self.watcher.tallies;
        let kinds = [
            Tally::Unmapped,
            Tally::Replaced,
            Tally::Filtered,
            Tally::Refused,
        ];
        let [unmapped, replaced, filtered, refused] = kinds.map(|it| self.quotas.cpus.total(it));
        let state = self.watcher.lock();
        let lines = [
            (c"regions", state.regions.len() as u64),
            (c"max-regions", limits.regions as u64),
            (c"pending", state.regions.pending() as u64),
            (c"counter", state.regions.counter()),
            (c"features", u64::from(state.features)),
            (c"hits-unmapped", tallies.get(Tally::Unmapped)),
            (c"hits-replaced", tallies.get(Tally::Replaced)),
            (c"hits-filtered", tallies.get(Tally::Filtered)),
            (c"refused", tallies.get(Tally::Refused)),
            (c"files", files as u64),
            (c"max-files", limits.files as u64),
            (c"user-regions", user_regions as u64),
            (c"max-user-regions", limits.user_regions as u64),
            (c"node-unmapped", unmapped),
            (c"node-replaced", replaced),
            (c"node-filtered", filtered),
            (c"node-refused", refused),
        ];
        drop(state);
        for (key, value) in lines {
            show(key, value);
        }
    }
}
