//! What `ummunotify run` adds to unmodified libraries, in instructions. `hits.c` does the timing.

use crate::workload::table;
use vm_tests::process::sh;

/// Each row's name, its argument for `hits`, and what the launcher must say of it.
const ROWS: [(&str, &str, &str); 5] = [
    ("UCP hit: `ucp_mem_map` and unmap", "ucp", "protected: UCX"),
    ("Open MPI `rcache` hit, one thread", "rcache", "protected: Open MPI"),
    ("libfabric hit: `fi_mr_reg` and close", "fabric", "protected: libfabric"),
    ("UCP message of 8 bytes, to itself", "small", "protected: UCX"),
    ("`MADV_DONTNEED`, with no transport", "none", "ummunotify:"),
];

pub fn run() {
    table("The preload (instructions)", &["operation", "stock", "under the launcher", "added"]);
    for (name, argument, verdict) in ROWS {
        let [stock, ours] = ["", "$STAGE/release/bin/ummunotify run --require"].map(|launcher| {
            sh(&format!(
                ". vm-tests/soft-roce.env; export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self \
                 OMPI_MCA_osc=rdma OMPI_MCA_mpi_leave_pinned=1; {launcher} hits {argument}"
            ))
        });
        assert!(ours.contains(verdict), "{ours}");
        let [stock, ours] = [stock, ours]
            .map(|output| output.lines().find_map(|line| line.parse::<i64>().ok()).expect(&output));
        println!("| {name} | {stock} | {ours} | {} |", ours - stock);
    }
}
