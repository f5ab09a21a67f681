//! The benchmarks behind `docs/performance.md`. Each prints its tables in Markdown.

mod cache_costs;
mod coverage;
mod hit_costs;
mod holds;
#[path = "../../ummunotify/examples/transport/link.rs"]
mod link;
mod module_costs;
mod native;
mod neighbours;
mod peers;
mod preload_costs;
mod workload;

use std::process::ExitCode;
use vm_tests::process::in_child;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    for argument in &arguments {
        match argument.split_once('=').unwrap_or((argument, "")) {
            ("native", _) => in_child(native::run),
            ("hits", _) => in_child(hit_costs::in_instructions),
            ("coverage", _) => in_child(coverage::run),
            ("peers", _) => in_child(cache_costs::beside_peers),
            ("sizes", "") => in_child(|| cache_costs::by_size("/dev/null".as_ref())),
            ("sizes", data) => in_child(|| cache_costs::by_size(data.as_ref())),
            ("growth", _) => in_child(cache_costs::by_count),
            ("large", _) => in_child(cache_costs::large_entries),
            ("where-ucp-is", _) => println!("{}/libpeers.a", env!("OUT_DIR")),
            ("register", _) => in_child(module_costs::register),
            ("unmap", _) => in_child(module_costs::unmap_and_remap),
            ("holds", _) => in_child(holds::run),
            ("files", _) => in_child(module_costs::many_files),
            ("neighbours", _) => in_child(neighbours::run),
            ("jobs", _) => in_child(preload_costs::jobs),
            ("preload", _) => in_child(preload_costs::hits),
            ("starts", _) => in_child(preload_costs::starts),
            ("gpu", _) => in_child(preload_costs::gpu),
            ("patterns", only) => in_child(|| preload_costs::patterns(only)),
            _ => return usage(),
        }
    }
    if arguments.is_empty() {
        return usage();
    }
    ExitCode::SUCCESS
}

fn usage() -> ExitCode {
    eprintln!("usage: ummunotify-bench NAME...");
    eprintln!("  on the host:  native");
    eprintln!(
        "  in the guest: hits coverage peers sizes[=DATA] growth large register unmap holds files \
         neighbours preload starts gpu patterns[=ONE] jobs"
    );
    ExitCode::FAILURE
}
