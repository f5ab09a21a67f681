//! What sites and users have set, in variables and in the libraries' files.

use super::{mpi::*, *};

/// Runs `command` while the file at `path` holds `text`.
fn with_file(path: &str, text: &str, command: &str) -> String {
    format!(
        "mkdir -p $(dirname {path}); printf '{text}\\n' >{path}; trap 'rm {path}' EXIT; {command}"
    )
}

#[track_caller]
fn is_right(command: &str, verdict: &str) {
    let output = prints(command, &[verdict]);
    let right = output.matches(": right").count() + output.matches(": fresh").count();
    assert_eq!(right, 2, "`{command}` printed:\n{output}");
}

#[test]
#[serial]
fn a_setting_that_turns_a_cache_on_leaves_it_watched_or_else_off() {
    let conf = "FI_PREFER_SYSCONFIG=1\\nFI_MR_CACHE_MAX_COUNT=64\\nFI_MR_CACHE_MONITOR=memhooks";
    let home = "export HOME=/tmp/home;";
    let (btl, fabric) = (open_mpi(BTL_UCT), "fabric changes");
    for (before, program) in [
        ("UCX_RCACHE_ENABLE=y".into(), "ucp"),
        (with_file("/tmp/home/ucx.conf", "UCX_RCACHE_ENABLE=y", home), "ucp"),
        ("FI_MR_CACHE_MONITOR=memhooks FI_MR_CACHE_MAX_COUNT=64".into(), fabric),
        (with_file("/etc/libfabric.conf", conf, ""), fabric),
        (format!("MPI_UCX_RCACHE_ENABLE=y {}", open_mpi(PML_UCX)), "mpi two-sided"),
        (format!("{btl} --mca mpi_leave_pinned 1"), "mpi two-sided"),
        (
            with_file(
                "/tmp/home/.openmpi/mca-params.conf",
                " opal_leave_pinned = 1\\r",
                &format!("{home} {btl}"),
            ),
            "mpi two-sided",
        ),
    ] {
        is_right(&format!("{before} ummunotify run --require {program}"), "is watched");
        is_right(&format!("{before} ummunotify run {UNLOADED} $STAGE/bin/{program}"), "");
    }
}

#[test]
#[serial]
fn a_setting_that_asks_for_no_cache_stands() {
    let in_file = |future| {
        with_file("/tmp/home/ucx.conf", "UCX_RCACHE_ENABLE=n", &format!("HOME=/tmp/home {future}"))
    };
    let fabric = "fabric changes";
    for (before, program) in [
        ("UCX_RCACHE_ENABLE=No".into(), "ucp"),
        (String::new(), "env UCX_RCACHE_ENABLE=n ucp"),
        (in_file(""), "ucp"),
        (in_file(INLINED), "ucp"),
        ("FI_MR_CACHE_MAX_COUNT=0".into(), fabric),
        ("FI_MR_CACHE_MAX_COUNT=0".into(), "fabric-static changes"),
        (with_file("/etc/libfabric.conf", "FI_MR_CACHE_MONITOR=disabled", ""), fabric),
        (format!("FI_MR_CACHE_MONITOR=disabled {}", open_mpi(MTL_OFI)), "mpi two-sided"),
        (format!("{} --mca mpi_leave_pinned 0", open_mpi(BTL_UCT)), "mpi two-sided"),
    ] {
        is_right(&format!("{before} ummunotify run {program}"), "asks for no cache");
    }
    stops("UCX_RCACHE_ENABLE=n ummunotify run --require ucp", "asks for no cache");
}

#[test]
#[parallel]
fn ucx_still_warns_of_the_users_unused_variables_and_of_none_of_ours() {
    let output = prints("UCX_NO_SUCH_THING=1 ummunotify run ucp", &["variable: UCX_NO_SUCH_THING"]);
    assert_eq!(output.matches("unused environment variable").count(), 1, "{output}");
}

#[test]
#[parallel]
fn keeping_caches_leaves_on_only_what_cannot_be_watched() {
    is_right("ummunotify run --keep-caches --require ucp", "is watched");
    prints(&format!("{INLINED} ummunotify run --keep-caches ucp"), &["WRONG", "is unknown"]);
    stops("ummunotify run --keep-caches --require fabric-static changes", "is unknown");
}

#[test]
#[serial]
fn a_device_that_is_denied_or_full_leaves_the_job_right_and_says_the_cure() {
    let module = Module::restricted();
    is_right(&format!("{AS_NOBODY} ummunotify run ucp"), "join the group");
    drop(module);
    let _module = Module::with("max_regions=0");
    for program in ["ucp", "fabric changes", "fabric-static changes"] {
        is_right(&format!("ummunotify run {program}"), "is uncached: the limit");
    }
}
