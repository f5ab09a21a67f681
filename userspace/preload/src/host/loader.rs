//! What each loaded object would have called without us.

use super::Object;
use std::{
    ffi::{c_char, c_void, CStr},
    marker::PhantomData,
    ops::Range,
    ptr::{self, NonNull},
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

/// The address that an interposed function returns to.
pub(crate) type Caller = usize;

/// How deep [`callers`] looks.
pub(crate) const MOST_CALLERS: usize = 48;

/// The return addresses on this thread's stack, innermost first. It takes thousands of instructions.
pub(crate) fn callers() -> impl Iterator<Item = Caller> {
    let mut frames = [ptr::null_mut(); MOST_CALLERS];
    // SAFETY: There is room for that many.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), MOST_CALLERS as _) };
    frames.into_iter().take(depth as usize).map(|frame| frame as Caller)
}

/// A function, or data, in another library.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Symbol(NonNull<c_void>);

impl Symbol {
    pub(crate) fn address(self) -> usize {
        self.0.as_ptr() as usize
    }

    /// # Safety
    ///
    /// `T` must be the type of a pointer to it.
    pub(crate) unsafe fn cast<T: Copy>(self) -> T {
        const { assert!(size_of::<T>() == size_of::<Self>()) };
        // SAFETY: The caller vouches for the type.
        unsafe { std::mem::transmute_copy(&self.0) }
    }
}

/// A handle for `dlsym`. Until it is closed, its object stays loaded, and at its addresses.
#[derive(Clone, Copy)]
pub(crate) struct Handle(*mut c_void);

impl Handle {
    pub(crate) const GLOBAL: Self = Self(libc::RTLD_DEFAULT);
    const NEXT: Self = Self(libc::RTLD_NEXT);

    /// Loads the library at `path` only if `may_load`.
    pub(crate) fn open(path: &CStr, may_load: bool) -> Option<Self> {
        let flags = libc::RTLD_LAZY | if may_load { 0 } else { libc::RTLD_NOLOAD };
        // SAFETY: The path is a string, and an empty one names the program.
        checked(unsafe { libc::dlopen(path.as_ptr(), flags) }).map(|handle| Self(handle.as_ptr()))
    }

    /// Looks in the object, and then in what it needs.
    pub(crate) fn symbol(self, name: &CStr) -> Option<Symbol> {
        // SAFETY: The handle is open, and the name is a string.
        checked(unsafe { libc::dlsym(self.0, name.as_ptr()) }).map(Symbol)
    }

    /// The same, for exactly that version.
    pub(super) fn versioned(self, name: &CStr, version: &CStr) -> Option<Symbol> {
        // SAFETY: The handle is open, and both are strings.
        checked(unsafe { libc::dlvsym(self.0, name.as_ptr(), version.as_ptr()) }).map(Symbol)
    }

    /// The same, if the symbol's object is `wanted`. That object then stays loaded.
    ///
    /// Before glibc 2.36, `dlsym` can give the oldest version of a symbol, so `version` is asked
    /// for too. That would pass over another interposer, whose symbol has none, and which wins.
    fn find(
        self,
        name: &CStr,
        version: Option<&CStr>,
        wanted: fn(&Object) -> bool,
    ) -> Option<Symbol> {
        let any = self.symbol(name)?;
        let home = Object::holding(any.address()).filter(wanted)?;
        let exact = version.and_then(|version| self.versioned(name, version));
        let exact = exact.filter(|exact| home.span.contains(&exact.address()));
        home.open().map(|_| exact.unwrap_or(any))
    }
}

/// Takes our failure's message away, so that the program's next `dlerror` does not see it.
fn checked(result: *mut c_void) -> Option<NonNull<c_void>> {
    NonNull::new(result).or_else(|| {
        // SAFETY: It has no preconditions.
        unsafe { libc::dlerror() };
        None
    })
}

/// A function of libc that we stand in front of, as whoever comes after us has it.
pub(crate) struct Next<F>(&'static CStr, AtomicPtr<c_void>, PhantomData<F>);

impl<F: Copy> Next<F> {
    /// # Safety
    ///
    /// `F` must be the type of a pointer to the function.
    pub(crate) const unsafe fn new(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// The function, if it has been looked up. Looking it up can allocate, and takes a lock.
    #[inline]
    pub(crate) fn known(&self) -> Option<F> {
        // SAFETY: `new` was promised the type.
        NonNull::new(self.1.load(Relaxed)).map(|function| unsafe { Symbol(function).cast() })
    }

    pub(crate) fn get(&self) -> Option<F> {
        self.known().or_else(|| {
            self.1.store(Handle::NEXT.symbol(self.0)?.0.as_ptr(), Relaxed);
            self.known()
        })
    }
}

/// Where one object's references are looked up.
pub(crate) struct Scope {
    /// `None` for code that was generated at run time.
    pub(crate) object: Option<Object>,
}

impl Scope {
    pub(crate) fn of(caller: Caller) -> Self {
        Self { object: Object::holding(caller) }
    }

    /// What a call of `name` that has come to us must be passed on to. That is never a tool which
    /// stands before us, since it would pass the call back.
    pub(crate) fn real(&self, name: &CStr, version: Option<&CStr>) -> Option<Symbol> {
        self.search(|handle| handle.find(name, version, Object::is_behind_us))
    }

    /// Finds a symbol that we do not define ourselves.
    pub(crate) fn any(&self, name: &CStr) -> Option<Symbol> {
        let find = |handle: Handle| handle.find(name, None, |_| true);
        find(Handle::GLOBAL).or_else(|| self.search(find))
    }

    /// The global scope comes first, and then the object's own libraries, which `RTLD_LOCAL` hides
    /// from everyone else.
    fn search(&self, find: impl Fn(Handle) -> Option<Symbol>) -> Option<Symbol> {
        let within = |object: &Object| {
            let handle = object.open()?;
            let found = find(handle);
            // SAFETY: We have just opened it, and `find` keeps what it has found loaded.
            unsafe { libc::dlclose(handle.0) };
            found
        };
        // A tail call or a tool hides the true caller, and then any definition is better than none.
        let anywhere = || Object::all().iter().find_map(within);
        find(Handle::NEXT).or_else(|| self.object.as_ref().and_then(within)).or_else(anywhere)
    }
}

/// For `entry.c`: what `caller` would have called under the name `name`, or 0.
///
/// # Safety
///
/// `name` must be a string, and `index` must be its own, below 32.
#[no_mangle]
pub(crate) unsafe extern "C" fn ummunotify_rs_real(
    name: *const c_char,
    index: usize,
    caller: Caller,
) -> usize {
    static CALLERS: [PerCaller<usize>; 32] = [const { PerCaller::new() }; 32];
    // SAFETY: Our caller promises that it is one.
    let name = || unsafe { CStr::from_ptr(name) };
    *CALLERS[index].get(caller, |scope| scope.real(name(), None).map_or(0, Symbol::address))
}

/// A value for each calling object, made at its first call. It takes no lock, so that a forked
/// child cannot find one held.
pub(crate) struct PerCaller<T>(boxcar::Vec<(Range<usize>, T)>);

impl<T> PerCaller<T> {
    pub(crate) const fn new() -> Self {
        Self(boxcar::Vec::new())
    }

    /// Two threads may both call `make`.
    #[inline]
    pub(crate) fn get(&self, caller: Caller, make: impl FnOnce(&Scope) -> T) -> &T {
        let known = self.0.iter().find(|(_, (span, _))| span.contains(&caller));
        known.map_or_else(|| self.add(caller, make), |(_, (_, value))| value)
    }

    #[cold]
    fn add(&self, caller: Caller, make: impl FnOnce(&Scope) -> T) -> &T {
        super::politely(|| {
            let scope = Scope::of(caller);
            let kept = scope.object.as_ref().filter(|object| object.open().is_some());
            let span = kept.map_or(caller..caller + 1, |object| object.span.clone());
            &self.0[self.0.push((span, make(&scope)))].1
        })
    }
}
