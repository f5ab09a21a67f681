//! Ordinary programs, which must not be able to tell that the preload is there.

use super::{launcher::launch, mpi::*, *};

/// It must print the same, and end in the same way, with the launcher as without. Returns what it printed.
#[track_caller]
fn is_as_stock(command: &str) -> String {
    let [stock, launched] = ["", "ummunotify run -q"].map(|launcher| {
        sh(&format!("{{ {}\n}} 2>&1; echo status $?", command.replace("LAUNCH", launcher)))
    });
    assert_eq!(launched, stock, "{command}");
    assert!(stock.ends_with("status 0\n"), "{command}: {stock}");
    stock
}

/// The number that `command` prints, without the launcher and with it.
fn both(command: &str) -> [usize; 2] {
    ["", "ummunotify run -q"].map(|launcher| {
        sh(&format!("{launcher} {command}")).lines().next().unwrap().parse().unwrap()
    })
}

#[test]
#[parallel]
fn a_thread_that_starts_programs_can_be_cancelled() {
    is_as_stock("LAUNCH ordinary cancel");
}

#[test]
#[parallel]
fn starting_a_program_takes_little_more_stack() {
    assert!(is_as_stock("LAUNCH ordinary variables").starts_with("status 0"));
    let [stock, launched] = both("ordinary handler");
    assert!(launched <= stock + 2048, "{launched} bytes, against {stock}");
}

#[test]
#[parallel]
fn registering_takes_little_more_stack_and_our_threads_have_room() {
    let [stock, launched] = both("confined");
    assert!(launched <= stock + 2048, "{launched} bytes, against {stock}");
}

#[test]
#[parallel]
fn a_constructor_and_a_destructor_can_wait_for_a_thread_that_calls_us() {
    is_as_stock("LAUNCH plugins local '' $STAGE/lib/confined.so");
}

#[test]
#[parallel]
fn locks_errors_filters_and_roots_are_left_alone() {
    assert!(is_as_stock("cp /bin/true /tmp/locked; LAUNCH ordinary lock /tmp/locked")
        .contains("locked 1"));
    assert!(is_as_stock("LAUNCH ordinary dlerror").contains("/no/such.so"));
    is_as_stock("LAUNCH ordinary seccomp");
    sh("mkdir -p /tmp/jail/bin /tmp/jail$(dirname $(realpath /lib64/ld-*64.so.2)) /tmp/jail/lib64; cp /bin/sh /tmp/jail/bin
        cp /lib64/ld-*64.so.2 /tmp/jail/lib64; cp /lib/*/libc.so.6 /tmp/jail/usr/lib/x86_64-linux-gnu");
    assert!(is_as_stock("LAUNCH ordinary chroot /tmp/jail").starts_with("inside"));
}

#[test]
#[parallel]
fn a_program_that_loses_the_preload_in_a_new_root_is_named_and_stopped_if_we_are_required() {
    sh("mkdir -p /tmp/bare; cp $(which busybox) /tmp/bare");
    prints("ummunotify run chroot /tmp/bare /busybox echo ran", &["/busybox is uncached", "ran"]);
    assert!(!stops(
        "ummunotify run --require chroot /tmp/bare /busybox echo ran",
        "/busybox is uncached"
    )
    .contains("ran\n"));
}

#[test]
#[parallel]
fn each_caller_gets_its_own_function() {
    let script = "echo 'exit 3' >/tmp/unmarked; chmod +x /tmp/unmarked; LAUNCH ordinary versions /tmp/unmarked";
    assert!(is_as_stock(script).starts_with("-8 768\n"));
    is_as_stock("cd $STAGE/bin; LAUNCH ordinary execv release-static");
}

#[test]
#[serial]
fn a_shim_over_a_private_mpi_can_spawn() {
    prints(
        &format!("mpirun.openmpi {OPEN_MPI} 1 {MTL_OFI} ummunotify run -q shim"),
        &["spawned: 0"],
    );
}

#[test]
#[parallel]
fn a_program_finds_no_function_that_its_library_may_lack() {
    for name in [
        "MPI_Win_allocate_c",
        "MPI_Win_create",
        "ibv_reg_mr_ex",
        "ibv_reg_dmabuf_mr",
        "ibv_qp_to_qp_ex",
        "fi_open",
    ] {
        assert!(is_as_stock(&format!("LAUNCH ordinary name {name}")).starts_with('0'));
    }
}

#[test]
#[parallel]
fn a_programs_own_default_stands_and_turning_us_off_undoes_everything() {
    assert!(is_as_stock("LAUNCH ordinary default FI_MR_CACHE_MAX_COUNT").starts_with("0\n"));
    is_as_stock("ASAN_OPTIONS=a=1 UCX_RCACHE_ENABLE=y LAUNCH env UMMUNOTIFY_CACHE=off env | sort");
}

#[test]
#[parallel]
fn a_process_with_no_transport_makes_no_system_call_of_ours() {
    // The loader's own calls end with a `munmap` of its cache.
    let script = "ummunotify run -q strace -qq -o /tmp/calls ordinary execv /bin/true
        cut -d'(' -f1 /tmp/calls | awk '/^execve/ { loads = 1; print }; !loads; /^munmap/ { loads = 0 }'
        grep -c 'open.*libummunotify-preload' /tmp/calls";
    assert_eq!(sh(script), "execve\nalarm\nexecve\nexit_group\n2\n");
}

#[test]
#[parallel]
fn the_sanitizers_find_nothing_of_ours() {
    for (program, scene) in [("pins-asan", "released"), ("pins-tsan", "racing")] {
        assert!(is_as_stock(&format!("LAUNCH {program} {scene}")).contains("right"));
    }
}

#[test]
#[parallel]
fn a_suspended_job_holds_up_no_other_and_records_stay_whole() {
    let script =
        "for file in /dev/shm/ummunotify-lines-65534 held.jsonl; do set -- flock $file \"$@\"; done
        PMIX_RANK=0 timeout 100 \"$@\" ummunotify run --report held.jsonl rcache";
    assert!(launch(script).1.contains("protected: UCX") && reports("/tmp/held.jsonl").len() == 1);
    let text = sh("ummunotify run -q --report /proc/self/fd/1 rcache >/tmp/mixed; grep -v '^cached, fresh$' /tmp/mixed >/tmp/whole; cat /tmp/mixed");
    assert!(
        text.contains("\ncached, fresh\n") && reports("/tmp/whole")[0]["ended"] == true,
        "{text}"
    );
}

#[test]
#[parallel]
fn a_report_that_hangs_holds_up_no_transfer() {
    // Opening a pipe that nobody reads never returns.
    let output = sh("mkfifo /tmp/hung; UMMUNOTIFY_REPORT=/tmp/hung LD_PRELOAD=libummunotify-preload.so timeout 100 rcache");
    assert!(output.contains("cached, fresh") && output.contains("protected: UCX"), "{output}");
}

#[test]
#[parallel]
fn a_job_stays_protected_through_an_upgrade() {
    let script = "d=$(mktemp -d); mkdir $d/bin $d/lib; cp $STAGE/bin/ummunotify $d/bin
        cp -a $STAGE/libexec $d; cp -a $STAGE/lib/libummunotify-preload.so* $d/lib; cd $d/lib
        upgrade='cp libummunotify-preload.so.0 next; ln -sf next libummunotify-preload.so.0; rm *.so.0.*.*'
        $d/bin/ummunotify run --require sh -c \"$upgrade; rcache\"";
    let (status, output) = launch(script);
    assert!(status == 0 && output.contains("protected: UCX"), "{output}");
}
