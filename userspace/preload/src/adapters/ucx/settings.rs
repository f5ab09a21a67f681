//! Answers UCX's questions about its switches.

use super::libucs::*;
use crate::{
    host::{uncancelled, Caller, Object},
    instances::{Instance, Mode},
    switches::{self, Question, Value},
};
use std::{
    cell::Cell,
    ffi::{c_char, c_int, c_void, CStr, CString},
    ptr, slice,
};
use ummunotify_stacks::UCX;

thread_local! {
    /// Whether this thread is reading settings for a library whose calls of libucs come to us.
    static IS_BOUND_TO_US: Cell<bool> = const { Cell::new(false) };
    /// Whether we are reading them ourselves.
    static IS_INQUIRING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn answer(question: &Question) -> Value {
    let (name, libucs) = (question.switch.name, &question.asker);
    let is_main = name == UCX.switches[0].name;
    let is_an_unset_variant = question.users.is_none() && question.name != name.as_bytes();
    // libucs asks for the first while it is being loaded, when we must do nothing more.
    if name == "UCX_WARN_UNUSED_ENV_VARS" || is_an_unset_variant || is_main && IS_INQUIRING.get() {
        return question.users;
    }

    let (stack, series) = identify(libucs);
    excuse_our_variables(libucs, series.is_some_and(|series| series < (1, 13)));
    // UCX would warn of a variable that it has not read, so the main one always gets a value.
    let setting = question.users.or_else(|| is_main.then(|| setting_in_files(libucs)).flatten());
    let declined_by = UCX.declined_by(|it| match setting {
        Some(setting) if it == name => Some(setting.to_string_lossy().into()),
        _ => switches::users_text(it),
    });
    let unbound =
        (!IS_BOUND_TO_US.get()).then_some("its calls are bound past us, as under RTLD_DEEPBIND");
    let obstacle = unbound.or_else(|| obstacle(libucs));
    let may_crash = series.is_none_or(|series| ((1, 16)..=(1, 21)).contains(&series));
    let why = obstacle.map(|it| {
        UCX.cost.filter(|_| may_crash).map_or(it.into(), |cost| format!("{it}, and so {cost}"))
    });
    let mode = Mode::decide(declined_by, why.as_deref());
    // We meet any cache that it creates all the same.
    let is_the_users =
        mode.is_on() || obstacle.is_none() || name == "UCX_RNDV_THRESH" && !may_crash;
    // knem does not pin through libibverbs.
    if !matches!(name, "UCX_KNEM_RCACHE" | "UCX_RNDV_THRESH") {
        Instance::new(&UCX, libucs, &stack, mode).add();
    }
    if is_the_users {
        setting
    } else {
        question.off()
    }
}

/// Keeps UCX's warning of unused variables from naming ours. It keeps the prefixes that it has
/// checked in the same table as the variables that it has read, so we have it check their names.
fn excuse_our_variables(libucs: &Object, lacks_the_main_one: bool) {
    let Some(check) = libucs.symbol(c"ucs_config_parser_print_env_vars_once") else { return };
    let ours = &UCX.switches[usize::from(!lacks_the_main_one)..];
    for name in ours.iter().filter_map(|switch| CString::new(switch.name).ok()) {
        // SAFETY: It takes a string, and keeps a copy.
        unsafe { check.cast::<unsafe extern "C" fn(*const c_char)>()(name.as_ptr()) };
    }
}

/// What `UCX_RCACHE_ENABLE` is in this copy's `ucx.conf` files, or else by default.
fn setting_in_files(libucs: &Object) -> Value {
    static KNOWN: boxcar::Vec<(usize, Value)> = boxcar::Vec::new();
    if let Some((_, (_, setting))) = KNOWN.iter().find(|(_, known)| known.0 == libucs.span.start) {
        return *setting;
    }
    IS_INQUIRING.set(true);
    let printed = print_settings(libucs).unwrap_or_default();
    IS_INQUIRING.set(false);
    let setting = match printed.lines().find_map(|line| line.strip_prefix("UCX_RCACHE_ENABLE=")) {
        Some("n" | "no") => c"n",
        Some("y" | "yes") => c"y",
        _ => c"try",
    };
    KNOWN.push((libucs.span.start, Some(setting)));
    Some(setting)
}

fn print_settings(libucs: &Object) -> Option<String> {
    type Read = unsafe extern "C" fn(*const c_char, *const c_char, *mut *mut c_void) -> Status;
    type Print = unsafe extern "C" fn(*mut c_void, *mut libc::FILE, *const c_char, c_int);
    const PRINT_CONFIG: c_int = 1;
    let libucp = libucp_beside(libucs)?;
    let [read, print, release] = [c"ucp_config_read", c"ucp_config_print", c"ucp_config_release"]
        .map(|it| libucp.symbol(it));
    let (mut config, mut text, mut len) = (ptr::null_mut(), ptr::null_mut(), 0);
    // SAFETY: These are their types in `ucp/api/ucp.h`. Closing the stream leaves us its text.
    unsafe {
        (read?.cast::<Read>()(ptr::null(), ptr::null(), &mut config) == OK).then_some(())?;
        let stream = libc::open_memstream(&mut text, &mut len);
        if !stream.is_null() {
            print?.cast::<Print>()(config, stream, c"".as_ptr(), PRINT_CONFIG);
            libc::fclose(stream);
        }
        release?.cast::<unsafe extern "C" fn(*mut c_void)>()(config);
        let copy = (!text.is_null()).then(|| slice::from_raw_parts(text.cast::<u8>(), len));
        let copy = copy.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        libc::free(text.cast());
        copy
    }
}

/// # Safety
///
/// As for UCX's, which has four or five arguments.
#[no_mangle]
unsafe extern "C" fn ummunotify_rs_ucs_config_parser_fill_opts(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    caller: Caller,
) -> Status {
    const NAME: &CStr = c"ucs_config_parser_fill_opts";
    type Fill = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> Status;
    static CALLERS: crate::host::PerCaller<Option<Fill>> = crate::host::PerCaller::new();
    // SAFETY: Passing on an argument too many does no harm.
    let real = CALLERS.get(caller, |scope| Some(unsafe { scope.lasting(NAME, None)?.cast() }));
    let Some(real) = real else { return ERR_UNSUPPORTED };
    let outer = IS_BOUND_TO_US.replace(true);
    // SAFETY: We pass on what our caller gave us.
    let status = uncancelled(|| unsafe { real(a, b, c, d, e) });
    IS_BOUND_TO_US.set(outer);
    status
}
