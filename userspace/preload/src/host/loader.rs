//! What each loaded object would have called without us.

use super::{Link, Object};
use std::{
    ffi::{c_char, c_void, CStr},
    marker::PhantomData,
    ptr::{self, NonNull},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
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
    pub(super) fn at(address: usize) -> Option<Self> {
        NonNull::new(address as _).map(Self)
    }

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
///
/// Each call waits for the loader's lock. So use it only while a stack starts, which loads libraries itself.
#[derive(Clone, Copy)]
pub(crate) struct Handle(*mut c_void);

impl Handle {
    const GLOBAL: Self = Self(libc::RTLD_DEFAULT);
    const NEXT: Self = Self(libc::RTLD_NEXT);

    /// Loads the library at `path` only if `may_load`.
    pub(crate) fn open(path: &CStr, may_load: bool) -> Option<Self> {
        // SAFETY: That is its type. UCX puts a function of its own in our own reference to it.
        static DLOPEN: Next<unsafe extern "C" fn(*const c_char, i32) -> *mut c_void> =
            unsafe { Next::new(c"dlopen") };
        let flags = libc::RTLD_LAZY | if may_load { 0 } else { libc::RTLD_NOLOAD };
        // SAFETY: The path is a string.
        checked(unsafe { DLOPEN.get()?(path.as_ptr(), flags) }).map(|handle| Self(handle.as_ptr()))
    }

    pub(crate) fn of(object: &Object) -> Option<Self> {
        if object.is_the_program() {
            Some(Self::GLOBAL)
        } else {
            Self::open(object.name(), false)
        }
    }

    /// Looks in the object, and then in what it needs.
    pub(crate) fn symbol(self, name: &CStr) -> Option<Symbol> {
        // SAFETY: The handle is open, and the name is a string.
        checked(unsafe { libc::dlsym(self.0, name.as_ptr()) }).map(Symbol)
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

/// The next definition after ours of a function that libc has. It takes no lock.
fn next(name: &CStr) -> usize {
    // SAFETY: libc was loaded with the program, and the search ends there at the latest.
    let all = unsafe { Link::all() };
    let find = |link: &Link| link.dynamic().find(name, None);
    // Where libc comes before us, so that nobody else calls us, we call libc.
    let is_libc = |link: &&Link| link.dynamic().find(c"gnu_get_libc_version", None).is_some();
    let libc = all.clone().take_while(|link| !link.is_ours()).find(is_libc);
    libc.and_then(find)
        .or_else(|| all.skip_while(|link| !link.is_ours()).skip(1).find_map(find))
        .unwrap_or(0)
}

/// # Safety
///
/// `name` must be a string.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_next(name: *const c_char) -> usize {
    // SAFETY: Our caller promises that it is one.
    next(unsafe { CStr::from_ptr(name) })
}

/// A function of libc, as whoever comes after us has it.
pub(crate) struct Next<F>(&'static CStr, AtomicUsize, PhantomData<F>);

impl<F: Copy> Next<F> {
    /// # Safety
    ///
    /// `F` must be the type of a pointer to the function.
    pub(crate) const unsafe fn new(name: &'static CStr) -> Self {
        Self(name, AtomicUsize::new(0), PhantomData)
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<F> {
        if self.1.load(Relaxed) == 0 {
            self.1.store(next(self.0), Relaxed);
        }
        // SAFETY: `new` was promised the type.
        Symbol::at(self.1.load(Relaxed)).map(|function| unsafe { function.cast() })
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
        let behind_us = Object::definitions(name, version).into_iter().filter(|it| it.1);
        self.choose(name, Handle::NEXT, behind_us.map(|it| it.0).collect())
    }

    /// The same, for a function whose library is to stay loaded.
    pub(crate) fn lasting(&self, name: &CStr, version: Option<&CStr>) -> Option<Symbol> {
        self.real(name, version)
            .inspect(|it| _ = Object::holding(it.address()).inspect(Object::keep_loaded))
    }

    /// Finds a symbol that we do not define ourselves.
    pub(crate) fn any(&self, name: &CStr) -> Option<Symbol> {
        self.choose(
            name,
            Handle::GLOBAL,
            Object::definitions(name, None).into_iter().map(|it| it.0).collect(),
        )
    }

    /// Only the loader knows which of several is in the global scope, which comes first. Next come the
    /// object's own libraries, which `RTLD_LOCAL` hides from everyone else.
    fn choose(&self, name: &CStr, global: Handle, definitions: Vec<Symbol>) -> Option<Symbol> {
        // The loader may give another version of the same object's.
        let found_by = |handle: Handle| {
            let home = Object::holding(handle.symbol(name)?.address())?;
            definitions
                .iter()
                .find(|it| Object::holding(it.address()).as_ref() == Some(&home))
                .copied()
        };
        let own = || found_by(Handle::of(self.object.as_ref()?)?);
        let chosen = (definitions.len() > 1).then(|| found_by(global).or_else(own)).flatten();
        // A tail call or a tool hides the true caller, and then any definition is better than none.
        chosen.or(definitions.first().copied())
    }
}

/// For `entry.c`: what `caller` would have called under the name `name`, or 0.
///
/// # Safety
///
/// `name` must be a string, and `index` must be its own, below 8.
#[no_mangle]
pub(crate) unsafe extern "C" fn ummunotify_rs_real(
    name: *const c_char,
    index: usize,
    caller: Caller,
) -> usize {
    static CALLERS: [PerCaller<usize>; 8] = [const { PerCaller::new() }; 8];
    // SAFETY: Our caller promises that it is one.
    let name = || unsafe { CStr::from_ptr(name) };
    *CALLERS[index].get(caller, |scope| scope.real(name(), None).map_or(0, Symbol::address))
}

/// A value for each calling object, made at its first call. It takes no lock, so that a forked
/// child cannot find one held.
pub(crate) struct PerCaller<T>(boxcar::Vec<Entry<T>>);

struct Entry<T> {
    start: usize,
    /// It is 0 once the entry has been forgotten.
    len: AtomicUsize,
    value: T,
}

impl<T> PerCaller<T> {
    pub(crate) const fn new() -> Self {
        Self(boxcar::Vec::new())
    }

    #[inline]
    fn entry(&self, caller: Caller) -> Option<&Entry<T>> {
        self.0.iter().map(|it| it.1).find(|it| caller.wrapping_sub(it.start) < it.len.load(Relaxed))
    }

    /// Two threads may both call `make`.
    #[inline]
    pub(crate) fn get(&self, caller: Caller, make: impl FnOnce(&Scope) -> T) -> &T {
        self.entry(caller).map_or_else(|| self.add(caller, make), |entry| &entry.value)
    }

    /// Is for a caller that has taken the addresses of an object which has been unloaded.
    pub(crate) fn forget(&self, caller: Caller) {
        self.entry(caller).inspect(|entry| entry.len.store(0, Relaxed));
    }

    #[cold]
    fn add(&self, caller: Caller, make: impl FnOnce(&Scope) -> T) -> &T {
        super::preserving_thread_state(|| {
            let scope = Scope::of(caller);
            let span =
                scope.object.as_ref().map_or(caller..caller + 1, |object| object.span.clone());
            let entry = Entry { start: span.start, len: span.len().into(), value: make(&scope) };
            &self.0[self.0.push(entry)].value
        })
    }
}
