//! Answers each library's own question of whether its cache is on. They all ask with `getenv`.
//!
//! The environment itself never changes, so a child, or a library that we cannot reach, still finds
//! the caches off.

use crate::{
    adapters,
    claims::{Claim, Fate},
    host::{self, politely, Caller, Next, Object},
};
use std::{
    ffi::{c_char, CStr, CString},
    ptr,
};
use ummunotify_stacks::{environment::WAS, Stack, Switch};

// SAFETY: That is its type.
static GETENV: Next<unsafe extern "C" fn(*const c_char) -> *const c_char> =
    unsafe { Next::new(c"getenv") };

/// A variable's value. Like any result of `getenv`, it is good until the variable is changed.
pub(crate) type Value = Option<&'static CStr>;

pub(crate) fn prepare() {
    GETENV.get();
}

/// What is really in the environment.
fn real(name: &CStr) -> Value {
    // SAFETY: The name is a string, and so is any result. `environ` is null, or a list of strings.
    unsafe {
        let value = match GETENV.known() {
            Some(getenv) => getenv(name.as_ptr()),
            // An allocator may ask while it starts, when `dlsym` must not be called.
            None => {
                let entries = crate::follow::strings(crate::follow::environ());
                let value = ummunotify_stacks::environment::find(entries, name.to_bytes());
                value.map_or(ptr::null(), |value| value.as_ptr().cast())
            }
        };
        (!value.is_null()).then(|| CStr::from_ptr(value))
    }
}

/// What the variable `name` would be without the launcher.
fn users(switch: &Switch, name: &[u8]) -> Value {
    let read = |pieces: &[&[u8]]| real(&CString::new(pieces.concat()).ok()?);
    let value = read(&[name]);
    if switch.is_ours(value.map(CStr::to_bytes)) {
        return read(&[WAS.as_bytes(), name]);
    }
    value
}

/// Whether a library that passes us by finds the cache of `stack` off.
pub(crate) fn are_off(stack: &Stack) -> bool {
    stack.switches.iter().all(|switch| {
        let value = CString::new(switch.name).ok().and_then(|name| real(&name));
        let value = value.map(CStr::to_bytes);
        switch.is_ours(value) || !switch.overrides(switch.name.as_bytes(), value)
    })
}

/// The name of the stack's main switch, if the user has asked for no cache with it.
pub(crate) fn declined_by(stack: &'static Stack) -> Option<&'static str> {
    let main = &stack.switches[0];
    let value = users(main, main.name.as_bytes())?;
    main.is_declined_by(value.to_bytes()).then_some(main.name)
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
            return self.switch.off;
        }
        self.users
    }

    fn needs_overriding(&self) -> bool {
        self.switch.overrides(self.name, self.users.map(CStr::to_bytes))
    }

    pub(crate) fn answer(&self, fate: &Fate) -> Value {
        if fate.is_on() {
            return self.users;
        }
        self.off()
    }

    /// Whether it comes from the stack's own shared library.
    pub(crate) fn is_from_the_library(&self) -> bool {
        self.stack.library.is_some_and(|library| self.asker.is_called(library))
    }

    /// The answer for a copy of a stack that no adapter can reach.
    pub(crate) fn answer_without_an_adapter(&self) -> Value {
        let Self { stack, switch, asker, .. } = self;
        let fate = if stack.releases.is_empty() && !switch.is_always_set && !self.needs_overriding()
        {
            Fate::Harmless
        } else {
            let obstacle = match stack.library {
                Some(_) => "it is not a shared library of its own",
                None => "this ummunotify cannot watch its cache",
            };
            Fate::decide(declined_by(stack), Some(obstacle))
        };
        let answer = self.answer(&fate);
        Claim::new(stack, asker, &format!("{stack} in {}", asker.path().display()), fate).make();
        answer
    }
}

#[cold]
fn answer(stack: &'static Stack, switch: &'static Switch, name: &CStr, caller: Caller) -> Value {
    let Some(asker) = Object::holding(caller).filter(|it| !it.is_ours()) else { return real(name) };
    let users = users(switch, name.to_bytes());
    let question = Question { stack, switch, name: name.to_bytes(), asker, users };
    if !host::is_active() {
        users
    } else if question.is_from_the_library() {
        adapters::answer(&question)
    } else if Claim::of(stack, &question.asker).is_some() || question.asker.holds(stack.mark) {
        question.answer_without_an_adapter()
    } else {
        // It may be a tool that passes the question on for the library, or a mere onlooker.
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
        Some((stack, switch)) => politely(|| answer(stack, switch, name, caller)),
        None => real(name),
    };
    value.map_or(ptr::null(), CStr::as_ptr)
}
