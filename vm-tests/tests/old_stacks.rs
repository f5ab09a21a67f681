//! Debian 12's UCX and libfabric, and the glibc of Enterprise Linux 9, for `make test-all`.

use crate::integration::{over_soft_roce, FRESH, STALE};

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
fn libfabric_1_17_caches_again_after_a_change_and_leaks_no_watch() {
    assert!(old("", "fabric changes").contains(STALE));
    let output = old("ummunotify run --require", "fabric changes domains frees");
    let scenes = format!("{FRESH}two domains: fresh and cached\nfrees: the watches have gone\n");
    assert!(output.contains(&scenes) && output.contains("protected: libfabric 1.17"), "{output}");
}

#[test]
fn both_libraries_work_on_glibc_2_34() {
    let glibc = "$OLD_STACKS/glibc/x86_64-conda-linux-gnu/sysroot/lib64";
    for library in ["fabric", "preload"] {
        let loader = format!(
            "sh -c '{glibc}/ld-linux-x86-64.so.2 --library-path {glibc}:$LD_LIBRARY_PATH \
             --preload libummunotify-{library}.so \"$@\"' sh"
        );
        let output = old(&loader, "fabric glibc changes");
        assert!(output.contains("glibc 2.34\n") && output.contains(FRESH), "{output}");
    }
}
