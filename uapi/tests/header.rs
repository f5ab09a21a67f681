//! Compiles the C header against every size, offset and constant of the Rust definition.

use std::{
    fmt::Write as _,
    io::Write as _,
    mem::offset_of,
    process::{Command, Stdio},
};
use ummunotify_uapi::*;

const HEADER: &str = include_str!("../include/linux/ummunotify.h");

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! layout {
    ($rust:ty, $c:literal: $($field:ident = $name:literal),*) => {
        [(format!("sizeof(struct {})", $c), size_of::<$rust>()), $(
            (format!("offsetof(struct {}, {})", $c, $name), offset_of!($rust, $field)),
            (
                format!("sizeof(((struct {} *)0)->{})", $c, $name),
                size_of_field(|s: &$rust| &s.$field),
            ),
        )*]
    };
}

macro_rules! constants {
    ($($name:ident),*) => {
        [$((concat!("UMMUNOTIFY_", stringify!($name)).to_string(), $name as usize)),*]
    };
}

fn facts() -> Vec<(String, usize)> {
    let mut facts = Vec::new();
    facts.extend(layout!(RegisterIoctl, "ummunotify_register_ioctl":
        start = "start", end = "end", user_cookie = "user_cookie", flags = "flags",
        reserved = "reserved"));
    facts.extend(layout!(Event, "ummunotify_event":
        kind = "type", flags = "flags", hint_start = "hint_start", hint_end = "hint_end",
        user_cookie_counter = "user_cookie_counter"));
    facts.extend(constants!(MAGIC, EXCHANGE_FEATURES, REGISTER_REGION, UNREGISTER_REGION));
    facts.extend(constants!(FEATURE_REASONS, FEATURE_CLOSES, EVENT_TYPE_INVAL, EVENT_TYPE_LAST));
    facts.extend(constants!(EVENT_FLAG_HINT, EVENT_FLAG_UNMAPPED, EVENT_FLAG_REPLACED));
    facts.extend(layout!(ReplaceIoctl, "ummunotify_replace_ioctl":
        region = "region", old_cookie = "old_cookie"));
    facts.extend(constants!(FEATURE_ONE_SHOT, FEATURE_ORDINARY, FEATURE_REPLACE, REPLACE_REGION));
    facts.extend(constants!(REGISTER_FLAG_ONE_SHOT, REGISTER_FLAG_ORDINARY, EVENT_FLAG_ENDED));
    facts.extend(constants!(FEATURE_CERTAIN, REGISTER_FLAG_CERTAIN));
    facts.extend(constants!(EVENT_FLAG_KEPT, EVENT_FLAG_CHANGED));
    facts.extend(layout!(IdentifyIoctl, "ummunotify_identify_ioctl":
        start = "start", pages = "pages", ids = "ids"));
    facts.extend(constants!(FEATURE_CAUSE, FEATURE_SIGNAL, FEATURE_IDENTIFY, IDENTIFY_PAGES));
    facts.extend(constants!(FEATURE_PRIVATE_FRAMES, PAGE_ID_NONE, PAGE_ID_UNKNOWN));
    facts.extend(constants!(REGISTER_FLAG_CAUSE, REGISTER_FLAG_SIGNAL));
    facts.extend(constants!(EVENT_CAUSE_SHIFT, EVENT_CAUSE_MASK, EVENT_THREAD_SHIFT));
    facts.extend(constants!(CAUSE_UNKNOWN, CAUSE_KERNEL, CAUSE_OTHER_PROCESS, CAUSE_FAULT));
    facts.extend(constants!(CAUSE_RELEASE, CAUSE_DISCARD, CAUSE_MAPPED_OVER, CAUSE_MOVED_OVER));
    facts.extend(constants!(CAUSE_FILE, CAUSE_OTHER_CALL));
    facts
}

#[test]
fn the_header_matches_the_rust_definition() {
    let mut source = format!("#include <stddef.h>\n{HEADER}");
    for (expression, value) in facts() {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    let mut compiler = Command::new("cc")
        .args(["-Wall", "-Werror", "-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

#[test]
fn every_constant_in_the_header_is_checked() {
    let facts = facts();
    for line in HEADER.lines().filter(|line| line.starts_with("#define UMMUNOTIFY_")) {
        let name = line.split_whitespace().nth(1).unwrap();
        assert!(facts.iter().any(|(known, _)| known == name), "{name} has no Rust counterpart");
    }
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn the_numbers_are_those_of_2009() {
    assert_eq!(EXCHANGE_FEATURES, 0xc004_5501);
    assert_eq!(REGISTER_REGION, 0x4020_5502);
    assert_eq!(UNREGISTER_REGION, 0x4008_5503);
    assert_eq!((size_of::<RegisterIoctl>(), size_of::<Event>()), (32, 32));
}
