//! Debian 12's UCX and libfabric, and the glibc of Enterprise Linux 9, for `make test-all`.

use crate::integration::{over_soft_roce, prints, FRESH, STALE};

/// Runs a program that was built against the old libraries, with them.
fn old(before: &str, program: &str) -> String {
    let libraries = "$OLD_STACKS/debian/usr/lib/x86_64-linux-gnu";
    over_soft_roce(&format!(
        "LD_LIBRARY_PATH={libraries}:{libraries}/libibverbs:$STAGE/lib {before} $STAGE/bin/old-{program}"
    ))
}

#[test]
fn ucx_1_13_is_wrong_without_us_and_right_with_us() {
    assert_eq!(old("", "ucp").matches("WRONG").count(), 2);
    let output = old("ummunotify run --require", "ucp");
    assert!(
        output.matches(": right").count() == 2 && output.contains("protected: UCX 1.13"),
        "{output}"
    );
}

#[test]
fn ucx_1_13_is_right_with_the_preload_lost() {
    let output = old("ummunotify run start raw", "ucp");
    assert!(output.matches(": right").count() == 2 && !output.contains("WARN"), "{output}");
}

/// A provider of its day can hit without asking the monitor.
#[test]
fn libfabric_1_17_has_its_cache_replaced() {
    assert!(old("", "fabric changes").contains(STALE));
    let output = old("ummunotify run --require", "fabric changes domains");
    let scenes = format!("cached\n{FRESH}two domains: fresh and cached\n");
    assert!(output.contains(&scenes) && output.contains("1.17 is replaced"), "{output}");
}

fn loader(version: &str) -> String {
    let glibc = format!("$OLD_STACKS/glibc-{version}/x86_64-conda-linux-gnu/sysroot/lib64");
    format!("{glibc}/ld-linux-x86-64.so.2 --library-path {glibc}")
}

#[test]
fn the_preload_works_on_glibc_2_34() {
    let loader = format!("ummunotify run sh -c '{}:$LD_LIBRARY_PATH \"$@\"' sh", loader("2.34"));
    let output = old(&loader, "fabric glibc changes");
    assert!(output.contains(&format!("glibc 2.34\ncached\n{FRESH}")), "{output}");
}

#[test]
fn a_program_on_glibc_2_28_starts() {
    let getconf = "$OLD_STACKS/glibc-2.28/x86_64-conda-linux-gnu/sysroot/usr/bin/getconf";
    for before in ["ummunotify run", "UMMUNOTIFY_CACHE=off ummunotify run", "ummunotify run env"] {
        prints(
            &format!("{before} {} {getconf} GNU_LIBC_VERSION", loader("2.28")),
            &["glibc 2.28\n"],
        );
    }
}
