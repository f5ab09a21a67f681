//! What `ummunotify run` adds to unmodified libraries, in instructions. `patterns.c` does the timing.

use crate::workload::table;
use vm_tests::process::sh;

const SETTINGS: &str = ". vm-tests/soft-roce.env; export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self \
                        OMPI_MCA_osc=rdma OMPI_MCA_mpi_leave_pinned=1 FI_MR_CACHE_MAX_COUNT=16384";
const LAUNCHER: &str = "$STAGE/release/bin/ummunotify run";

/// Runs `command` without the launcher and with it. The verdict must have `state`.
fn both(before: &str, command: &str, state: &str) -> [i64; 2] {
    let outputs =
        ["", LAUNCHER].map(|launcher| sh(&format!("{SETTINGS}; {before} {launcher} {command}")));
    assert!(outputs[1].contains(state), "{}", outputs[1]);
    outputs.map(|output| output.lines().find_map(|line| line.parse().ok()).expect(&output))
}

pub fn hits() {
    table("A hit (instructions)", &["stack", "state", "stock", "under the launcher", "added"]);
    for (name, before, command, state) in [
        ("UCP: `ucp_mem_map` and unmap", "", "patterns ucp", "watched"),
        ("Open MPI's `rcache`, one thread", "", "patterns rcache", "watched"),
        ("the same, with `MPI_THREAD_MULTIPLE`", "", "patterns threads", "watched"),
        ("libfabric: `fi_mr_reg` and close", "", "patterns fabric", "watched"),
        ("UCP of an unknown release", "LD_LIBRARY_PATH=$STAGE/future", "patterns ucp", "watched"),
        ("libfabric, linked statically", "", "patterns-static fabric", "replaced"),
    ] {
        let [stock, ours] = both(before, &format!("{command} hit 1"), state);
        println!("| {name} | {state} | {stock} | {ours} | {} |", ours - stock);
    }
    let columns = ["a checked transport", "stock", "added", "ten times: stock", "added"];
    table("Registrations that no cache holds (instructions)", &columns);
    for (name, what, kib) in [
        ("registers and releases 128 KiB", "pin", 128),
        ("registers and releases 8 MiB", "pin", 8 << 10),
        ("posts 4 MiB", "post", 4 << 10),
        ("posts 4 MiB, after another page of that registration was freed", "intact", 4 << 10),
        ("posts 4 MiB, after a page on each side was freed", "between", 4 << 10),
        ("posts 4 MiB, after a page of another registration was freed", "beside", 4 << 10),
    ] {
        let cells = [kib << 10, 10 * (kib << 10)].map(|bytes| {
            let [stock, ours] = both("", &format!("handwritten time {what} {bytes}"), "checked");
            format!("{stock} | {}", ours - stock)
        });
        println!("| {name} | {} |", cells.join(" | "));
    }
}

pub fn gpu() {
    let columns = [
        "entries",
        "ours",
        "ours, for one thread",
        "the driver's call, in each of ours",
        "UCP: `ucp_mem_map` and unmap",
    ];
    table("A hit on GPU memory, and its release (instructions)", &columns);
    let numbers = |command: String| {
        Vec::from_iter(sh(&format!("{SETTINGS}; {command}")).lines().flat_map(str::parse::<u64>))
    };
    for entries in [20, 200] {
        let [shared, local] = [128, 130].map(|flags| {
            numbers(format!("LD_LIBRARY_PATH=$STAGE/release/lib gpu time {flags} {entries}"))
        });
        let ucp = numbers(format!("vm-tests/c/with-gpudirect gpu-ucp {entries}"));
        println!("| {entries} | {} | {} | {} | {} |", shared[0], local[0], shared[1], ucp[0]);
    }
}

pub fn starts() {
    table("Starting a program and waiting for it (instructions)", &["program", "stock", "added"]);
    for (name, before) in [
        ("`/bin/true`", ""),
        ("a static program of 1 MB", "CHILD=$STAGE/bin/static-1"),
        ("a static program of 100 MB", "CHILD=$STAGE/bin/static-100"),
    ] {
        let [stock, ours] = both(before, "patterns none child 1", "ummunotify:");
        println!("| {name} | {stock} | {} |", ours - stock);
    }
    let empty =
        sh("CHILD_PRELOAD=$STAGE/lib/libempty.so patterns none child 1; patterns none child 1");
    let [with, without] = [0, 1].map(|at| empty.lines().nth(at).unwrap().parse::<i64>().unwrap());
    println!(
        "| `/bin/true`, with an empty preload in place of ours | {without} | {} |",
        with - without
    );
}

/// The guest has one clock, so a figure is for both ranks and the kernel's side of Soft-RoCE.
pub fn jobs() {
    // With a fixed threshold, glibc unmaps each large buffer as it is freed.
    const MPIRUN: &str = "MALLOC_MMAP_THRESHOLD_=131072 mpirun.openmpi --allow-run-as-root -n 2 \
        --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ucx --mca osc ucx";
    let columns = ["loop", "KiB", "stock", "under the launcher", "ratio"];
    table("A round of a job of two ranks, over UCX (instructions)", &columns);
    for (name, kib) in ["bandwidth", "allreduce"].into_iter().flat_map(|it| [(it, 64), (it, 640)]) {
        let [stock, ours] = both(MPIRUN, &format!("loops {name} {}", kib << 10), "watched");
        println!("| {name} | {kib} | {stock} | {ours} | {:.3}× |", ours as f64 / stock as f64);
    }
}

/// `only` picks one pattern.
pub fn patterns(only: &str) {
    const ALL: &[&str] = &["ucp", "rcache", "fabric"];
    let columns = ["pattern", "stack", "stock", "added", "ten times: stock", "added"];
    table("Patterns of use (instructions)", &columns);
    for (name, pattern, stacks) in [
        ("freeing its neighbour, and using a buffer of 40 MiB", "neighbour", ALL),
        ("a hit, while an idle cache has 100 stale entries", "idle", ALL),
        ("one `munmap` over 700 buffers, and the next hit", "unmap", ALL),
        ("freeing, mapping and registering 64 KiB again", "again", ALL),
        ("a miss of 64 KiB", "miss", ALL),
        ("a hit among 700 entries", "many", ALL),
        ("the first use of 64 KiB after `fork`", "fork", ALL),
    ] {
        for stack in stacks.iter().filter(|_| only.is_empty() || only == pattern) {
            let [[stock, ours], [large, ours_large]] = [1, 10]
                .map(|scale| both("", &format!("patterns {stack} {pattern} {scale}"), "watched"));
            let label =
                stack.replace("ucp", "UCP").replace("rcache", "Open MPI").replace("fab", "libfab");
            println!(
                "| {name} | {label} | {stock} | {} | {large} | {} |",
                ours - stock,
                ours_large - large
            );
        }
    }
}
