//! Finds the Python line that a traced call came from, through Python's stable interface alone.
//!
//! We may be inside `free` or without the interpreter's lock, where its frames cannot be read. So we ask it
//! to call us back, which its main thread does as soon as the present call of native code has returned.

use crate::host::{lock, preserving_thread_state, Object, Symbol};
use once_cell::race::OnceBox;
use std::{
    ffi::{c_char, c_int, CStr},
    sync::{
        atomic::{AtomicBool, Ordering::SeqCst},
        Mutex,
    },
};
use ummunotify_report::{
    verdict::{self, misses},
    PythonFrame, PythonStack,
};

const MOST_FRAMES: usize = 16;

/// A `PyObject *`, or 0.
type Value = usize;

struct Python {
    is_initialized: extern "C" fn() -> c_int,
    add_pending_call: extern "C" fn(extern "C" fn(usize) -> c_int, usize) -> c_int,
    current_frame: unsafe extern "C" fn() -> Value,
    attribute: unsafe extern "C" fn(Value, *const c_char) -> Value,
    as_text: unsafe extern "C" fn(Value, usize) -> *const c_char,
    line_of: unsafe extern "C" fn(Value) -> c_int,
    release: unsafe extern "C" fn(Value),
    clear_error: unsafe extern "C" fn(),
}

static PYTHON: OnceBox<Python> = OnceBox::new();
static IS_REQUESTED: AtomicBool = AtomicBool::new(false);
static AWAITED: Mutex<Option<PythonStack>> = Mutex::new(None);

/// Looks for an interpreter in this process.
pub(super) fn prepare() -> Option<()> {
    let find = |name| -> Option<Symbol> { Some(Object::definitions(name, None).first()?.0) };
    // SAFETY: These are their types.
    let python = unsafe {
        Python {
            is_initialized: find(c"Py_IsInitialized")?.cast(),
            add_pending_call: find(c"Py_AddPendingCall")?.cast(),
            current_frame: find(c"PyEval_GetFrame")?.cast(),
            attribute: find(c"PyObject_GetAttrString")?.cast(),
            as_text: find(c"PyUnicode_AsUTF8AndSize")?.cast(),
            line_of: find(c"PyFrame_GetLineNumber")?.cast(),
            release: find(c"Py_DecRef")?.cast(),
            clear_error: find(c"PyErr_Clear")?.cast(),
        }
    };
    PYTHON.set(python.into()).ok()
}

/// Asks for the call, if this is an interpreter's main thread. Returns whether one is on its way. A signal
/// handler may call it.
pub(super) fn request() -> bool {
    let is_main = || nix::unistd::gettid() == nix::unistd::getpid();
    let Some(python) = PYTHON.get().filter(|it| is_main() && (it.is_initialized)() != 0) else {
        return false;
    };
    if !IS_REQUESTED.swap(true, SeqCst) && (python.add_pending_call)(fill, 0) != 0 {
        IS_REQUESTED.store(false, SeqCst);
    }
    IS_REQUESTED.load(SeqCst)
}

/// The stack that the call which is on its way will fill in.
pub(super) fn awaited() -> Option<PythonStack> {
    let is_requested = || IS_REQUESTED.load(SeqCst);
    let mut awaited = is_requested().then(|| lock(&AWAITED))?;
    is_requested().then(|| awaited.get_or_insert_default().clone())
}

extern "C" fn fill(_: usize) -> c_int {
    IS_REQUESTED.store(false, SeqCst);
    let stack = lock(&AWAITED).take();
    if let (Some(stack), Some(python)) = (stack, PYTHON.get()) {
        // SAFETY: The interpreter is calling us, with its lock held.
        let _ = stack.0.set(unsafe { python.frames() });
        preserving_thread_state(|| (misses::note_python(&stack), verdict::flush()));
    }
    0
}

impl Python {
    /// # Safety
    ///
    /// This thread must hold the interpreter's lock, and have no exception pending.
    unsafe fn frames(&self) -> Vec<PythonFrame> {
        let mut owned = Vec::new();
        // SAFETY: Our caller promises that. Each new reference is released at the end.
        unsafe {
            let mut get = |object: Value, name: &CStr| {
                Some((self.attribute)(object, name.as_ptr()))
                    .filter(|it| *it != 0)
                    .inspect(|it| owned.push(*it))
            };
            let text = |value: Value| {
                Some(CStr::from_ptr((self.as_text)(value, 0).as_ref()?).to_string_lossy().into())
            };
            let (mut frames, mut frame) =
                (Vec::new(), Some((self.current_frame)()).filter(|it| *it != 0));
            // The outermost frame leads to `None`, which has no code.
            while let Some(this) = frame.filter(|_| frames.len() < MOST_FRAMES) {
                frame = get(this, c"f_code").and_then(|code| {
                    let (function, file) =
                        (text(get(code, c"co_name")?)?, text(get(code, c"co_filename")?)?);
                    frames.push((function, file, (self.line_of)(this) as u32));
                    get(this, c"f_back")
                });
            }
            (self.clear_error)();
            owned.into_iter().for_each(|value| (self.release)(value));
            frames
        }
    }
}
