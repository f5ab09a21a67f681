//! The C library, and unmodified libfabric, UCX and MPIs. The programs are in `vm-tests/c`.

mod checked;
mod following;
mod gpu;
mod hunting;
mod launcher;
mod libfabric;
pub mod mpi;
mod settings;
pub mod states;
mod ucx;
mod unnoticed;
mod verbs;

use serial_test::{parallel, serial};
use vm_tests::{process::sh, system::Module};

pub const FRESH: &str = "raw munmap: fresh\nhole punch: fresh\n";
pub const STALE: &str = "raw munmap: stale\nhole punch: stale\n";

/// Runs the next command with a UCX that claims a release which does not exist yet.
const FUTURE: &str = "LD_LIBRARY_PATH=$STAGE/future";

/// The same, with a UCP whose hits we cannot see.
const INLINED: &str = "LD_LIBRARY_PATH=$STAGE/inlined";

/// Runs the next command as an ordinary user, who may use Soft-RoCE.
const AS_NOBODY: &str =
    "chmod a+rw /dev/infiniband/*; setpriv --reuid 65534 --regid 65534 --clear-groups";

/// Starts a program, which must be named by its path, with the preload lost.
const UNLOADED: &str = "start raw";

/// Runs a command that must succeed, with the transports' settings for the guest's network.
#[track_caller]
pub fn over_soft_roce(command: &str) -> String {
    sh(&format!(". vm-tests/soft-roce.env; {command}"))
}

/// Runs a command that we must stop, for `reason`.
#[track_caller]
fn stops(command: &str, reason: &str) -> String {
    prints(&format!("{command}; test $? = 125"), &[reason, "the job stops"])
}

/// Takes each process's record out of a file that `--report` has written.
fn reports(path: impl ToString) -> Vec<serde_json::Value> {
    let contents = ummunotify_report::read::Contents::of(&[path.to_string().into()]).unwrap();
    std::fs::remove_file(path.to_string()).unwrap();
    assert_eq!(contents.unusable_count, 0);
    contents.records.iter().map(|record| serde_json::to_value(record).unwrap()).collect()
}

#[track_caller]
pub fn prints(command: &str, wanted: &[&str]) -> String {
    let output = over_soft_roce(command);
    assert!(wanted.iter().all(|text| output.contains(text)), "`{command}` printed:\n{output}");
    output
}

#[test]
#[parallel]
fn the_c_library_works_from_c_and_cpp_and_under_the_sanitizers() {
    for program in ["capi", "capi-c++", "capi-static", "capi-asan"] {
        assert_eq!(sh(program), format!("ok {}\n", env!("CARGO_PKG_VERSION")), "{program}");
    }
}

#[test]
#[parallel]
fn the_c_librarys_other_caches_work_and_a_cancelled_call_completes() {
    assert_eq!(sh("capi-kinds"), "ok\n");
}

#[test]
#[parallel]
fn the_c_library_can_be_loaded_again_and_again() {
    assert_eq!(sh("reload"), "ok\n");
}

#[test]
#[parallel]
fn a_miss_is_clean_under_valgrind() {
    assert_eq!(
        sh("valgrind -q --vgdb=no --read-inline-info=no --error-exitcode=1 capi-kinds miss"),
        "ok\n"
    );
}

#[test]
#[serial]
fn the_c_library_says_why_and_goes_on_without_the_device() {
    let _module = Module::unloaded();
    prints("capi-asan absent", &["ok"]);
}

#[test]
#[parallel]
fn the_libraries_export_only_their_own_symbols() {
    let foreign = |option: &str, library: &str| {
        let symbols = sh(&format!("nm -j --defined-only {option} $STAGE/lib/{library}"));
        assert!(symbols.contains("ummunotify_"));
        symbols
            .lines()
            .filter_map(|name| name.split('@').next())
            // The names of versions are in capitals.
            .filter(|name| {
                !name.starts_with("ummunotify_") && !name.starts_with(char::is_uppercase)
            })
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(foreign("-D", "libummunotify.so"), "");
    assert_eq!(foreign("-g", "libummunotify.a"), "");
    let entry = std::fs::read_to_string("userspace/preload/entry.c").unwrap();
    for name in foreign("-D", "libummunotify-preload.so").split(' ') {
        assert!(entry.contains(name.trim_start_matches('P').trim_start_matches("MPI")), "{name}");
    }
    assert!(!sh("nm -Dj $STAGE/lib/libummunotify-fabric.so").contains("ummunotify_rs_"));
    let symbols = sh("nm -Dj --defined-only $STAGE/lib/libummunotify.so");
    let versioned = symbols.lines().filter(|name| name.contains("@@UMMUNOTIFY_0."));
    let archived = sh("nm -gj --defined-only $STAGE/lib/libummunotify.a");
    assert_eq!(versioned.count(), archived.matches("ummunotify_").count(), "exports.map lacks one");
    prints("readelf -d $STAGE/bin/capi", &["[libummunotify.so.0]"]);
}
