//! Finds functions in libraries that the program has loaded, and that we do not link against.

use std::{
    ffi::{c_void, CStr},
    ptr::NonNull,
};

/// It stays loaded from now on.
#[derive(Clone, Copy)]
pub(crate) struct LoadedLibrary(NonNull<c_void>);

impl LoadedLibrary {
    pub(crate) fn find(name: &CStr) -> Option<Self> {
        // SAFETY: It loads nothing new, so no constructor runs.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })
            .map(Self)
    }

    /// # Safety
    ///
    /// `F` must be the type of a pointer to that function.
    pub(crate) unsafe fn function<F: Copy>(self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: The handle is open, the name is a string, and our caller vouches for the type.
        unsafe {
            NonNull::new(libc::dlsym(self.0.as_ptr(), name.as_ptr()))
                .map(|it| std::mem::transmute_copy(&it))
        }
    }
}
