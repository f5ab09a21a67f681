// SPDX-License-Identifier: GPL-2.0

//! An open `/dev/ummunotify`: checks each call's arguments and caller.

use crate::{
    counts::Count,
    file_state::FileState,
    in_flight::Slot,
    owner::{NeedsMutex, Owner, Progress, EVENT_SIZE},
    page_ids,
    quota::{Charge, Holder, Quotas},
    regions::FileId,
    request::Request,
    settings::REGION_BYTES,
    sys::{
        self,
        user::{self, Writer},
        AddressSpace, Arc, Caller, CounterPage, Error, Mutex, Result,
    },
    uapi::{self, RegisterIoctl},
    watcher::Watcher,
};
use core::{ffi::CStr, sync::atomic::Ordering::Relaxed};

/// About what a file takes of the kernel's memory, besides its counter's page and the in-flight table.
/// Each is charged as if it were the only one of its address space.
const FILE_BYTES: usize = 4096;

/// It is dropped when its last descriptor and mapping have gone.
pub(crate) struct OpenFile {
    /// Faults happen under this mutex, so `mmap` and the fault handler must not take it.
    owner: Mutex<Owner>,
    needs_mutex: NeedsMutex,
    watcher: Arc<Watcher>,
    id: FileId,
    page: Arc<CounterPage>,
    /// How many invalidations the watcher had filtered out before this file was opened.
    filtered_before: u64,
    user: Holder,
    quotas: Arc<Quotas>,
    /// It is dropped before `opener`, whose number another address space could then get.
    _slot: Charge,
    opener: AddressSpace,
}

impl OpenFile {
    pub(crate) fn open(
        quotas: &Arc<Quotas>,
        page: Arc<CounterPage>,
        is_read_only: bool,
    ) -> Result<Self> {
        let opener = AddressSpace::current().filter(|_| is_read_only);
        let opener = opener.ok_or(Error::EINVAL)?;
        let (user, limits) = (Holder::User(sys::current_user()), quotas.limits);
        let bytes = FILE_BYTES + sys::page_size() + limits.in_flight_slots * size_of::<Slot>();
        let space = Holder::AddressSpace(opener.id());
        let slot = Charge::new(quotas.clone(), space, 1)?;
        let charge = Charge::new(quotas.clone(), user, bytes / REGION_BYTES)?;
        let watcher = slot.watcher()?;
        let owner = Owner::new(watcher.clone(), page.clone(), charge)?;
        Ok(Self {
            id: owner.id,
            owner: Mutex::new(owner)?,
            needs_mutex: NeedsMutex::new(),
            filtered_before: watcher.filtered.load(Relaxed),
            watcher,
            page,
            user,
            quotas: quotas.clone(),
            _slot: slot,
            opener,
        })
    }

    /// Calls `action` under the spinlock.
    fn with_state<R>(&self, action: impl FnOnce(&mut FileState) -> R) -> Result<R> {
        Ok(action(self.watcher.lock().regions.file(self.id)?.data()))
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
        let features = self.with_state(|file| file.features)?;
        if command == uapi::IDENTIFY_PAGES && features & uapi::FEATURE_IDENTIFY != 0 {
            return page_ids::identify(&caller, &self.watcher.key, &user::read(arg)?);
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
            let mut state = watcher.lock();
            if !self.needs_mutex.get() {
                if let Some(wait) = watcher.add_region(&mut state, self.id, &request)? {
                    drop(state);
                    return watcher.wait(wait);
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
        if self.needs_mutex.get() {
            Watcher::subscribe(&self.watcher, &caller)?;
        }
        let wait = self.owner.lock()?.register(&request, &self.needs_mutex)?;
        self.watcher.wait(wait)
    }

    #[inline(never)]
    fn unregister(&self, arg: usize) -> Result {
        self.caller()?;
        let cookie = user::read(arg)?;
        let mut state = self.watcher.lock();
        if self.needs_mutex.get() {
            drop(state);
            return self.unregister_under_mutex(Some(cookie));
        }
        let mut file = state.regions.file_for_removal(self.id, cookie)?;
        let (was_known, is_sparse) = (file.remove(cookie), file.is_sparse());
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
            let _ = self.with_state(|file| file.counts.add(Count::Refused));
            self.watcher.count_for_the_node(Count::Refused);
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
            self.page.wait_until(|| self.is_readable())?;
        }
    }

    /// Copies out events until `out` is full, a LAST has gone, or there are none.
    #[inline]
    fn drain(&self, caller: &Caller<'_>, out: &mut Writer) -> Result {
        let mut progress = Progress::default();
        while out.len() >= EVENT_SIZE {
            let delivered = self
                .owner
                .lock()?
                .deliver(out, &mut progress, &self.needs_mutex)?;
            self.watcher.wait(delivered.wait)?;
            if delivered.is_over {
                break;
            }
            progress.compare(caller, &self.watcher.key)?;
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
        let _ = self.with_state(FileState::note_close);
    }

    /// Whatever is pending has a LAST owed behind it.
    pub(crate) fn is_readable(&self) -> bool {
        self.with_state(|file| file.owes_last) == Ok(true)
    }

    /// Calls `show` with the key and the value of each line of fdinfo.
    pub(crate) fn fdinfo(&self, mut show: impl FnMut(&CStr, u64)) {
        let limits = self.quotas.limits;
        let files = self.quotas.held_by(Holder::AddressSpace(self.opener.id()));
        let user_regions = self.quotas.held_by(self.user);
        let totals = Count::ALL.map(|kind| self.quotas.cpus.total(kind));
        let [unmapped, replaced, filtered, refused] = totals;
        let own_filtered = self.watcher.filtered.load(Relaxed);
        let mut state = self.watcher.lock();
        let Ok(mut file) = state.regions.file(self.id) else {
            return;
        };
        let lines = [
            (c"regions", file.len() as u64),
            (c"max-regions", limits.regions as u64),
            (c"pending", file.queued() as u64),
            (c"counter", file.data().counter()),
            (c"features", u64::from(file.data().features)),
            (c"hits-unmapped", file.data().counts.get(Count::Unmapped)),
            (c"hits-replaced", file.data().counts.get(Count::Replaced)),
            (
                c"hits-filtered",
                own_filtered.wrapping_sub(self.filtered_before),
            ),
            (c"refused", file.data().counts.get(Count::Refused)),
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
