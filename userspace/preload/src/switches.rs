//! Answers each library's own question of whether its cache is on. They all ask with `getenv`.
//!
//! The environment itself never changes, so a child, or a library that we cannot reach, still finds
//! the caches off.

use crate::{
    adapters,
    host::{self, preserving_thread_state, Caller, Next, Object},
    instances::{Instance, Mode},
};
use std::{
    ffi::{c_char, CStr, CString},
    ptr,
};
use ummunotify_launch::environment;
use ummunotify_stacks::{Stack, Switch};

/// A variable's value. Like any result of `getenv`, it is good until the variable is changed.
pub(crate) type Value = Option<&'static CStr>;

/// What is really in the environment.
fn real(name: &CStr) -> Value {
    // SAFETY: That is its type.
    static GETENV: Next<unsafe extern "C" fn(*const c_char) -> *const c_char> =
        unsafe { Next::new(c"getenv") };
    // SAFETY: The name is a string, and so is any result.
    unsafe {
        Some(GETENV.get()?(name.as_ptr())).filter(|it| !it.is_null()).map(|it| CStr::from_ptr(it))
    }
}

/// What the variable `name` would be without the launcher.
fn users(name: &[u8]) -> Value {
    let read = |name: &[u8]| Some(real(&CString::new(name).ok()?)?.to_bytes());
    let bytes = environment::users_value(name, read)?;
    // SAFETY: The bytes are those of a string that `getenv` has returned.
    Some(unsafe { CStr::from_ptr(bytes.as_ptr().cast()) })
}

/// The same, as text.
pub(crate) fn users_text(name: &str) -> Option<String> {
    users(name.as_bytes()).map(|value| value.to_string_lossy().into())
}

/// Whether a library that passes us by finds the cache of `stack` off.
pub(crate) fn are_off(stack: &Stack) -> bool {
    stack.switches.iter().all(|switch| {
        let value = CString::new(switch.name).ok().and_then(|name| real(&name));
        !switch.overrides(switch.name.as_bytes(), value.map(CStr::to_bytes))
    })
}

/// The variable with which the user has asked for no cache, if there is one.
pub(crate) fn declined_by(stack: &Stack) -> Option<&'static str> {
    stack.declined_by(users_text)
}

/// A library's call of `getenv` for a switch.
pub(crate) struct Question<'a> {
    pub(crate) stack: &'static Stack,
    pub(crate) switch: &'static Switch,
    /// The switch's name, perhaps behind a prefix.
    pub(crate) name: &'a [u8],
    pub(crate) asker: Object,
    /// The answer that leaves the cache as the user has it.
    pub(crate) users: Value,
}

impl Question<'_> {
    /// The answer that turns the cache off.
    pub(crate) fn off(&self) -> Value {
        if self.needs_overriding() {
            return Some(self.switch.off);
        }
        self.users
    }

    fn needs_overriding(&self) -> bool {
        self.switch.overrides(self.name, self.users.map(CStr::to_bytes))
    }

    pub(crate) fn answer(&self, mode: &Mode) -> Value {
        if mode.is_on() {
            return self.users;
        }
        self.off()
    }

    /// Whether it comes from the stack's own shared library.
    pub(crate) fn is_from_the_library(&self) -> bool {
        self.stack.library.is_some_and(|library| self.asker.is_called(library))
    }

    /// The mode of a copy of a stack that no adapter can reach.
    pub(crate) fn mode_without_an_adapter(&self) -> Mode {
        match self.stack.library {
            None if !self.switch.is_always_set && !self.needs_overriding() => Mode::Harmless,
            None => Mode::decide(
                declined_by(self.stack),
                Some("this ummunotify cannot watch its cache"),
            ),
            Some(_) => {
                Mode::decide(declined_by(self.stack), Some("it is not a shared library of its own"))
            }
        }
    }

    /// Records the mode of such a copy.
    pub(crate) fn add_the_asker(&self, mode: Mode) -> &'static Mode {
        let name = format!("{} in {}", self.stack, self.asker.path().display());
        &Instance::new(self.stack, &self.asker, &name, mode).add().mode
    }
}

#[cold]
fn answer(stack: &'static Stack, switch: &'static Switch, name: &CStr, caller: Caller) -> Value {
    let Some(asker) = Object::holding(caller).filter(|it| !it.is_ours()) else { return real(name) };
    let question =
        Question { stack, switch, name: name.to_bytes(), asker, users: users(name.to_bytes()) };
    let is_the_stack = question.is_from_the_library()
        || Instance::of(stack, &question.asker).is_some()
        || question.asker.holds(stack.signature);
    if !host::is_active() {
        question.users
    } else if is_the_stack {
        ummunotify_report::verdict::is_standard_error_intact();
        adapters::answer(&question)
    } else {
        // It may be a tool that passes the question on for the library, or code that is only curious.
        real(name)
    }
}

/// # Safety
///
/// As for libc's.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_getenv(name: *const c_char, caller: Caller) -> *const c_char {
    // SAFETY: libc, too, takes it for a string.
    let name = unsafe { CStr::from_ptr(name) };
    let value = match Switch::named(name.to_bytes()) {
        Some((stack, switch)) => preserving_thread_state(|| answer(stack, switch, name, caller)),
        None => real(name),
    };
    value.map_or(ptr::null(), CStr::as_ptr)
}
