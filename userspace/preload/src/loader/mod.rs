//! What the dynamic loader knows: the loaded objects, and what each would have called without us.

pub(crate) mod bindings;
mod object;

pub(crate) use object::Object;
use std::{
    ffi::{c_void, CStr},
    ops::Range,
    ptr::NonNull,
};

/// The address that an interposed function returns to.
pub(crate) type Caller = usize;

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

/// A handle for `dlsym`. It is never closed, so its object stays loaded, and at its addresses.
#[derive(Clone, Copy)]
pub(crate) struct Handle(*mut c_void);

impl Handle {
    const NEXT: Self = Self(libc::RTLD_NEXT);

    /// Loads the library at `path` only if `may_load`.
    pub(crate) fn open(path: &CStr, may_load: bool) -> Option<Self> {
        let flags = libc::RTLD_LAZY | if may_load { 0 } else { libc::RTLD_NOLOAD };
        // SAFETY: The path is a string, and an empty one names the program.
        checked(unsafe { libc::dlopen(path.as_ptr(), flags) }).map(|handle| Self(handle.as_ptr()))
    }

    /// Looks in the object and in what it needs, but never finds a symbol of ours.
    ///
    /// Before glibc 2.36, `dlsym` can give the oldest version of a symbol, so `version` is asked
    /// for too. That would pass over another interposer, whose symbol has none, and which wins.
    pub(crate) fn symbol(self, name: &CStr, version: Option<&CStr>) -> Option<Symbol> {
        // SAFETY: The handle is open, and the name is a string.
        let any = Symbol(checked(unsafe { libc::dlsym(self.0, name.as_ptr()) })?);
        let home = Object::holding(any.address())?;
        // SAFETY: As above.
        let look_up = |it: &CStr| unsafe { libc::dlvsym(self.0, name.as_ptr(), it.as_ptr()) };
        let exact = version.map(look_up).and_then(checked).map(Symbol);
        let exact = exact.filter(|exact| home.span.contains(&exact.address()));
        // A library that is loaded into every scope can still be unloaded.
        (!home.is_ours() && home.open().is_some()).then_some(exact.unwrap_or(any))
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

/// Where one object's references are looked up.
pub(crate) struct Scope {
    /// `None` for code that was generated at run time.
    pub(crate) object: Option<Object>,
}

impl Scope {
    pub(crate) fn of(caller: Caller) -> Self {
        Self { object: Object::holding(caller) }
    }

    /// What the object would have bound `name` to, were it not for us: the global scope comes first,
    /// and then its own libraries, which `RTLD_LOCAL` hides from everyone else.
    pub(crate) fn real(&self, name: &CStr, version: Option<&CStr>) -> Option<Symbol> {
        let own = self.object.as_ref().and_then(Object::open);
        let find = |handle: Handle| handle.symbol(name, version);
        // A tail call hides the true caller, and then any definition is better than none.
        let anywhere = || Object::all().iter().filter_map(Object::open).find_map(find);
        find(Handle::NEXT).or_else(|| own.and_then(find)).or_else(anywhere)
    }
}

/// A value for each calling object, made at its first call. It takes no lock, so that a forked
/// child cannot find one held.
pub(crate) struct PerCaller<T>(boxcar::Vec<(Range<usize>, T)>);

impl<T> PerCaller<T> {
    pub(crate) const fn new() -> Self {
        Self(boxcar::Vec::new())
    }

    /// Returns the caller's addresses too. Two threads may both call `make`.
    #[inline]
    pub(crate) fn entry(
        &self,
        caller: Caller,
        make: impl FnOnce(&Scope) -> T,
    ) -> &(Range<usize>, T) {
        let known = self.0.iter().find(|(_, (span, _))| span.contains(&caller));
        known.map_or_else(|| self.add(caller, make), |(_, entry)| entry)
    }

    #[inline]
    pub(crate) fn get(&self, caller: Caller, make: impl FnOnce(&Scope) -> T) -> &T {
        &self.entry(caller, make).1
    }

    #[cold]
    fn add(&self, caller: Caller, make: impl FnOnce(&Scope) -> T) -> &(Range<usize>, T) {
        crate::guest::politely(|| {
            let scope = Scope::of(caller);
            let kept = scope.object.as_ref().filter(|object| object.open().is_some());
            let span = kept.map_or(caller..caller + 1, |object| object.span.clone());
            &self.0[self.0.push((span, make(&scope)))]
        })
    }
}
