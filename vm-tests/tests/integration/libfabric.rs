//! libfabric, and Open MPI over it.

use super::*;

const PRELOAD: &str = "LD_PRELOAD=libummunotify-fabric.so";
/// Small queues, since the guest fills them slowly.
const SMALL: &str = "FI_OFI_RXM_MSG_RX_SIZE=8 FI_OFI_RXM_MSG_TX_SIZE=8 FI_OFI_RXM_BUFFER_SIZE=1024";

#[test]
fn libfabric_is_stale_without_us() {
    assert_eq!(sh(&format!("{SMALL} fabric changes")), STALE);
}

#[test]
fn libfabric_is_fresh_under_the_preload_and_releases_its_pins() {
    let output = sh(&format!("{SMALL} {PRELOAD} fabric pins changes domains"));
    assert_eq!(
        output,
        format!("pins: back to the baseline\n{FRESH}two domains: fresh and cached\n")
    );
}

#[test]
fn libfabric_is_fresh_after_the_explicit_call_unless_it_comes_late() {
    assert_eq!(sh(&format!("{SMALL} fabric-linked changes")), FRESH);
    prints(&format!("{SMALL} fabric-linked late"), &["a domain is already open"]);
}

#[test]
fn libfabric_obeys_its_own_variable() {
    let command = format!("{SMALL} {PRELOAD} FI_MR_CACHE_MONITOR=memhooks fabric changes");
    prints(&command, &[STALE, "FI_MR_CACHE_MONITOR is set"]);
}

#[test]
fn the_preload_does_nothing_in_a_process_without_libfabric() {
    let output = sh(&format!("UMMUNOTIFY_STATS=1 {PRELOAD} ls -l /proc/self/fd /proc/self/task"));
    assert!(!output.contains("ummunotify") && output.matches("\ndr").count() == 1, "{output}");
}

#[test]
#[serial]
fn the_preload_says_why_once_and_stands_aside_without_the_device() {
    let _module = Module::unloaded();
    let output = prints(&format!("{SMALL} {PRELOAD} fabric changes"), &[STALE]);
    assert_eq!(output.matches("modprobe ummunotify").count(), 1, "{output}");
}

#[test]
fn fi_pingpong_passes_under_the_preload() {
    let run = format!("UMMUNOTIFY_STATS=1 {PRELOAD} fi_pingpong -p verbs -c -e msg -I 5 -S 65536");
    let listening = "until ss -ltn | grep -q :47592; do kill -0 $! && sleep 0.2 || exit; done";
    let output = sh(&format!("{run} & {listening}; {run} 192.0.2.1 && wait $!"));
    assert_eq!(output.matches("libfabric monitor: watches=1 ").count(), 2, "{output}");
}

#[test]
fn open_mpi_over_libfabric_uses_our_monitor() {
    let mpirun = "mpirun --allow-run-as-root --oversubscribe -n 2 --mca pml cm --mca mtl ofi \
                  --mca btl self --mca mtl_ofi_provider_include 'verbs;ofi_rxm'";
    let command = format!("{SMALL} {mpirun} -x {PRELOAD} -x UMMUNOTIFY_STATS=1 mpi");
    let output = prints(&command, &["4 of 4 messages were right"]);
    assert_eq!(output.matches("libfabric monitor: watches=").count(), 2, "{output}");
    assert!(!output.contains("watches=0 "), "{output}");
}
