//! The C library, and unmodified libfabric, UCX and Open MPI. The programs are in `vm-tests/c`.

mod libfabric;

use serial_test::serial;
use vm_tests::{process::sh, system::Module};

const FRESH: &str = "raw munmap: fresh\nhole punch: fresh\n";
const STALE: &str = "raw munmap: stale\nhole punch: stale\n";

#[track_caller]
fn prints(command: &str, wanted: &[&str]) -> String {
    let output = sh(command);
    assert!(wanted.iter().all(|text| output.contains(text)), "`{command}` printed:\n{output}");
    output
}

#[test]
fn the_c_library_works_from_c_and_cpp_and_under_the_sanitizers() {
    for program in ["capi", "capi-c++", "capi-static", "capi-asan"] {
        assert_eq!(sh(program), format!("ok {}\n", env!("CARGO_PKG_VERSION")), "{program}");
    }
}

#[test]
#[serial]
fn the_c_library_says_why_and_goes_on_without_the_device() {
    let _module = Module::unloaded();
    prints("capi-asan absent", &["ok"]);
}

#[test]
fn the_libraries_export_only_their_own_symbols() {
    let foreign = |option: &str, library: &str| {
        let symbols = sh(&format!("nm -j --defined-only {option} $STAGE/lib/{library}"));
        assert!(symbols.contains("ummunotify_"));
        symbols
            .lines()
            .filter(|name| !name.starts_with("ummunotify_"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(foreign("-D", "libummunotify.so"), "");
    assert_eq!(foreign("-g", "libummunotify.a"), "");
    assert_eq!(foreign("-D", "libummunotify-fabric.so"), "fi_fabric fi_open");
    prints("readelf -d $STAGE/bin/capi", &["[libummunotify.so.0]"]);
}

#[test]
fn ucx_is_stale_without_us_and_fresh_with_us() {
    assert_eq!(sh("ucx-example --without"), format!("6 sends, 2 registrations\n{STALE}"));
    assert_eq!(sh("ucx-example"), format!("6 sends, 2 registrations\n{FRESH}"));
}
