//! The environment variables. The test runs itself again for each setting.

mod common;

use common::*;
use std::process::Command;
use ummunotify::{Cache, Simulator};

/// Builds a cache with no options, and gets three pages twice.
fn workload() {
    let (_simulator, monitor) = Simulator::new().unwrap();
    match Cache::builder(Mock::new()).monitor(monitor).build() {
        Ok(cache) => {
            [0, 0, 2, 2, 4, 4]
                .into_iter()
                .for_each(|page| drop(get(&cache, pages(page..page + 1))));
            if std::env::var_os("NEVER_DROP").is_some() {
                std::mem::forget(cache);
            }
        }
        Err(error) => eprintln!("error: {error}"),
    }
}

#[test]
fn variables_set_the_defaults() {
    if std::env::var_os("WORKLOAD").is_some() {
        return workload();
    }
    let off = "uncached (caching is turned off by UMMUNOTIFY_CACHE): hits=0 misses=6";
    let cases = [
        (
            "UMMUNOTIFY_CACHE",
            "",
            "ummunotify: cached (watching through /dev/ummunotify): hits=3 misses=3",
        ),
        ("UMMUNOTIFY_CACHE", "Required", "entries=3"),
        ("UMMUNOTIFY_CACHE", "off", off),
        ("UMMUNOTIFY_CACHE", "0", off),
        ("UMMUNOTIFY_CACHE", " No\r", off),
        ("UMMUNOTIFY_CACHE", "maybe", "error: UMMUNOTIFY_CACHE is \"maybe\", but must be auto"),
        ("UMMUNOTIFY_MAX_ENTRIES", "1", "entries=1"),
        ("UMMUNOTIFY_MAX_ENTRIES", "0", "turned off by UMMUNOTIFY_MAX_ENTRIES"),
        ("UMMUNOTIFY_MAX_ENTRIES", "-1", "error: UMMUNOTIFY_MAX_ENTRIES is"),
        ("UMMUNOTIFY_MAX_BYTES", "8 KiB", "entries=2"),
        ("UMMUNOTIFY_MAX_BYTES", "1G", "entries=3"),
        ("UMMUNOTIFY_MAX_BYTES", "lots", "error: UMMUNOTIFY_MAX_BYTES is"),
        ("UMMUNOTIFY_STATS", "verbose", "must be 1 or 0; it is taken as 1\nummunotify: cached"),
        (
            "UMMUNOTIFY_MAX_BYTES",
            "512",
            "uncached (UMMUNOTIFY_MAX_BYTES is \"512\", but must be at least one page",
        ),
        ("UMMUNOTIFY_CHECK", "maybe", "error: UMMUNOTIFY_CHECK is"),
        ("NEVER_DROP", "1", "hits=3 misses=3"),
        ("UMMUNOTIFY_STATS", "no", ""),
    ];
    for (name, value, expected) in cases {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("--nocapture").env_clear().envs([
            ("WORKLOAD", "1"),
            ("UMMUNOTIFY_STATS", "1"),
            (name, value),
        ]);
        let printed = String::from_utf8(child.output().unwrap().stderr).unwrap();
        assert!(
            printed.contains(expected) && printed.is_empty() == expected.is_empty(),
            "{name}={value}: {printed}"
        );
    }
}
