//! Release 0.1.0 against today's code, both ways. The harness builds it from git into `$FIRST`.

use serial_test::serial;
use vm_tests::{process::sh, system::Module};

const TODAY: &str = concat!("ok ", env!("CARGO_PKG_VERSION"), "\n");

#[test]
fn its_c_program_runs_against_todays_library() {
    assert_eq!(sh("$FIRST/stage/capi"), TODAY);
}

#[test]
fn its_c_program_also_builds_with_todays_header() {
    assert_eq!(sh("$FIRST/stage/capi-rebuilt"), TODAY);
}

#[test]
fn its_library_runs_on_todays_module() {
    assert_eq!(sh("LD_LIBRARY_PATH=$FIRST/stage/lib $FIRST/stage/capi"), "ok 0.1.0\n");
}

#[test]
#[serial]
fn todays_libraries_run_on_its_module() {
    let _module = Module::of_first_release();
    assert_eq!(sh("capi"), TODAY);
    assert_eq!(sh("ummunotify run --quiet rcache"), "cached, fresh\n");
    let tests = "vm-tests threads_that_keep_replacing a_full_table_evicts a_socket_keeps_its_bytes";
    assert!(sh(tests).contains("3 passed"));
    assert!(sh("ummunotify status --prometheus").contains("ummunotify_module_loaded 1"));
}
