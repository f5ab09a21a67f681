//! Records that survive, stack traces, and registrations that we cannot refresh.

use super::{launcher::launch, mpi::*, *};
use serde_json::Value;

/// The name of a file that each test has to itself.
struct Report;
const REPORT: Report = Report;

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "/tmp/{}.jsonl", std::thread::current().name().unwrap())
    }
}

/// Runs `command` with `LAUNCH` standing for the launcher. Returns what it printed, and the summary.
pub fn hunt(options: &str, command: &str) -> (String, Value) {
    let command = command.replace("LAUNCH", &format!("ummunotify run {options} --report {REPORT}"));
    let output = over_soft_roce(&format!("rm -f {REPORT}; {{ {command}\n}} 2>&1; echo status $?"));
    (output, serde_json::from_str(&sh(&format!("ummunotify report --json {REPORT}"))).unwrap())
}

#[track_caller]
fn passes_through(trace: &Value, function: &str) {
    let place = trace.as_array().unwrap().iter().find(|place| place["function"] == function);
    let place = place.unwrap_or_else(|| panic!("{function} is not in {trace:#}"));
    assert!(place["file"].as_str().unwrap().ends_with("hunt.c") && place["line"].is_u64());
}

#[test]
#[serial]
fn a_killed_jobs_report_names_the_buffer_and_both_functions() {
    for (stack, scene, mapping, change, function) in [
        (PML_UCX, "ftruncate kill", "/memfd:buffer (deleted)", "truncated", "reset_scratch_file"),
        (PML_UCX, "mremap abort", "anonymous memory", "moved_over", "swap_in_next_grid"),
        (BTL_UCT, "mremap kill", "anonymous memory", "moved_over", "swap_in_next_grid"),
        (MTL_OFI, "ftruncate kill", "/memfd:buffer (deleted)", "truncated", "reset_scratch_file"),
    ] {
        let (output, summary) =
            hunt("--trace", &format!("{} LAUNCH hunt {scene}", open_mpi(stack)));
        assert!(output.contains("rank 1 on ") && output.contains("missed a change"), "{output}");
        // Rank 0 may get to its end first.
        let counts = [&summary["processes"], &summary["missed"]];
        assert!(counts == [2, 1] && summary["unfinished"] != 0, "{output}{summary:#}");
        let buffer = &summary["buffers"][0];
        assert_eq!([&buffer["mapping"], &buffer["change"]], [mapping, change], "{buffer:#}");
        assert!(buffer["ranks"][0] == 1 && buffer["used_again"] == true, "{buffer:#}");
        passes_through(&buffer["registered_at"], "exchange_halo");
        passes_through(&buffer["changed_at"], function);
        let text = prints(
            &format!("! ummunotify report --fail-on-miss {REPORT}"),
            &[function, "exchange_halo"],
        );
        assert!(text.lines().count() < 30, "{text}");
    }
}

#[test]
#[serial]
fn an_ordinary_coarray_program_is_mended_and_the_report_names_its_line() {
    let mpirun = open_mpi(BTL_UCT);
    prints(&format!("{mpirun} coarrays"), &["WRONG"]);
    let (output, summary) = hunt("--trace", &format!("{mpirun} LAUNCH coarrays"));
    assert!(output.matches("is right").count() == 2 && output.contains("status 0"), "{output}");
    let text = sh(&format!("ummunotify report {REPORT}"));
    let changed = text.split("It was changed here:").nth(1).expect(&text);
    assert!(changed.lines().take(4).any(|line| line.ends_with("coarrays.f90:20")), "{text}");
    assert!(summary["missed"].as_u64() > Some(2), "{text}");
    assert_eq!(summary["buffers"].as_array().unwrap().len(), 1, "{text}");
}

#[test]
#[serial]
fn the_report_of_a_python_program_names_its_lines() {
    let mpirun = format!("LD_PRELOAD=libonce.so {}", open_mpi(PML_UCX));
    hunt("--trace", &format!("{mpirun} LAUNCH /usr/bin/python3 vm-tests/mpi.py"));
    let (text, source) = (sh(&format!("ummunotify report {REPORT}")), include_str!("../../mpi.py"));
    let code_under = |heading: &str| {
        let frame = text.split(heading).nth(1).and_then(|rest| rest.lines().nth(1)).expect(&text);
        source
            .lines()
            .nth(frame.split("mpi.py:").nth(1).expect(&text).parse::<usize>().unwrap() - 1)
            .unwrap()
            .trim()
    };
    assert!(
        ["WORLD.Send(buffer, 1)", "WORLD.Recv(buffer, 0)"]
            .contains(&code_under("registered here:")),
        "{text}"
    );
    assert_eq!(code_under("changed here:"), "os.ftruncate(file, 0)");
}

#[test]
#[serial]
fn a_healthy_job_is_never_accused() {
    let replaced = format!("{INLINED} {}", open_mpi(PML_UCX));
    for mpirun in [open_mpi(PML_UCX), open_mpi(BTL_UCT), open_mpi(MTL_OFI), replaced] {
        let (output, summary) = hunt("--trace", &format!("{mpirun} LAUNCH hunt healthy"));
        assert!(
            summary["missed"] == 0 && summary["verdicts"]["protected"] == 2,
            "{output}{summary:#}"
        );
        assert!(
            output.matches("ummunotify:").count() == 1 && output.contains("status 0"),
            "{output}"
        );
        sh(&format!("ummunotify report --fail-on-miss {REPORT}"));
    }
}

#[test]
#[serial]
fn a_window_whose_pages_go_is_never_called_protected_and_the_job_goes_on() {
    let replaced = format!("{INLINED} {}", open_mpi(PML_UCX));
    for mpirun in [open_mpi(PML_UCX), open_mpi(BTL_UCT), replaced] {
        let (output, summary) = hunt("", &format!("{mpirun} LAUNCH hunt windows"));
        assert!(
            output.matches("had it registered").count() == 1 && output.contains("status 0"),
            "{output}"
        );
        let buffer = &summary["buffers"][0];
        assert_eq!(
            [&buffer["holder"], &buffer["change"]],
            ["transport", "truncated"],
            "{summary:#}"
        );
        let outlived =
            summary["caches"].as_array().unwrap().iter().filter_map(|it| it["outlived"].as_u64());
        assert!(
            summary["verdicts"]["not_protected"] == 1 && outlived.sum::<u64>() == 1,
            "{summary:#}"
        );
    }
}

#[test]
#[parallel]
fn a_record_is_true_however_the_process_ends() {
    for end in ["15", "9", "_exit", "exec", "worker"] {
        let (output, summary) = hunt("", &format!("END={end} LAUNCH rcache"));
        assert!(!output.contains("nothing to protect"), "{end}: {output}");
        let record = &reports(REPORT)[..];
        assert!(
            matches!(record, [only] if only["verdict"] == "protected" && only["ended"] == false),
            "{end}: {record:#?}"
        );
        assert!(
            summary["missed"] == 1 && summary["buffers"][0]["used_again"] == true,
            "{end}: {summary:#}"
        );
    }
    let (_, summary) = hunt("", "LAUNCH sh -c 'kill -9 $$'");
    assert_eq!(summary["verdicts"]["undecided"], 1);
}

#[test]
#[parallel]
fn a_miss_is_recorded_though_the_transport_is_never_called_again() {
    for (options, end) in [("", "later"), ("--trace", "at-once")] {
        let (_, summary) = hunt(options, &format!("END={end} LAUNCH rcache"));
        assert!(
            summary["missed"] == 1 && summary["buffers"][0]["used_again"] == false,
            "{summary:#}"
        );
    }
}

#[test]
#[parallel]
fn a_replaced_caches_misses_are_listed_too() {
    let (_, summary) = hunt("", "LAUNCH fabric-static changes");
    assert!(
        summary["caches"][0]["state"] == "replaced" && summary["missed"].as_u64() > Some(0),
        "{summary:#}"
    );
}

#[test]
#[parallel]
fn a_checked_transport_is_stopped_before_it_posts_stale_pages() {
    let posts = ["send", "recv", "wr", "list"].map(|post| (post, "truncate", "truncated"));
    let changes = [
        ("mremap", "moved_over"),
        ("munmap", "unmapped"),
        ("discard", "discarded"),
        ("child", "another_process"),
    ];
    for (post, change, name) in posts.into_iter().chain(changes.map(|it| ("send", it.0, it.1))) {
        prints(&format!("handwritten {post} {change}"), &["WRONG"]);
        let (output, summary) = hunt("--trace", &format!("LAUNCH handwritten {post} {change}"));
        assert!(
            output.contains("posted work over stale pages") && output.contains("status 125"),
            "{output}"
        );
        assert!(!output.contains("WRONG") && summary["missed"] == 1, "{output}{summary:#}");
        let buffer = &summary["buffers"][0];
        assert!(buffer["change"] == name && buffer["used_again"] == true, "{buffer:#}");
        assert_eq!(buffer["changed_at"][0].is_null(), change == "child", "{buffer:#}");
    }
    let output = prints("ummunotify run --keep-caches handwritten send munmap", &["WRONG"]);
    assert_eq!(output.matches("posted work over stale pages").count(), 1, "{output}");
}

#[test]
#[parallel]
fn a_checked_transport_whose_posted_pages_are_intact_goes_on() {
    for (change, missed) in [("free", 0), ("harmless", 0), ("elsewhere", 1)] {
        let (output, summary) = hunt("", &format!("LAUNCH handwritten send {change}"));
        assert!(output.contains("status 0") && summary["missed"] == missed, "{output}{summary:#}");
        assert_eq!(output.matches("had it registered").count(), missed, "{output}");
    }
}

#[test]
#[parallel]
fn only_trace_takes_the_signal() {
    let handles_it = |options| {
        let mask =
            sh(&format!("cd /tmp; END=mask ummunotify run -q {options} rcache | grep SigCgt"));
        u64::from_str_radix(mask[7..].trim(), 16).unwrap() & (1 << (libc::SIGURG - 1)) != 0
    };
    assert!(!handles_it("") && handles_it("--trace"));
    assert_eq!(reports("/tmp/ummunotify-local.jsonl").len(), 1);
}

#[test]
#[parallel]
fn each_run_speaks_once() {
    let step = format!("export SLURM_JOB_ID={} SLURM_STEP_ID=0", fastrand::u32(..));
    let ranks = "for r in 0 1 2; do SLURM_PROCID=$r PMI_FD=9 sh -c 'HEAP=1 ummunotify run --require rcache; :'; done";
    let (_, output) =
        launch(&format!("{step}; {ranks}; {ranks}; export SLURM_RESTART_COUNT=1; {ranks}"));
    assert_eq!(output.matches("rank 0 on ").count(), 3, "{output}");
    assert_eq!(output.matches("the job stops").count(), 3, "{output}");
}

#[test]
#[serial]
fn the_innermost_launchers_rank_counts() {
    let torchrun = "for r in 0 1 2; do RANK=$r WORLD_SIZE=3 LAUNCH rcache; done";
    for launcher in [
        format!("PMIX_RANK=0 {MPICH} 3 LAUNCH rcache"),
        format!("OMPI_COMM_WORLD_RANK=7 sh -c '{torchrun}'"),
    ] {
        let (output, summary) = hunt("", &launcher);
        assert_eq!(summary["ranks_with_misses"], serde_json::json!([0, 1, 2]), "{launcher}");
        assert_eq!(
            [output.matches("protected:").count(), output.matches("missed a change").count()],
            [1, 1],
            "{output}"
        );
    }
}

#[test]
#[parallel]
fn a_reports_name_and_its_records_tell_jobs_apart() {
    let job = "SLURM_JOB_ID=12 SLURM_STEP_ID=3 SLURM_PROCID=4 USER=u";
    launch(&format!("{job} ummunotify run --report 'r-%j-%J-%t-%u-100%' rcache"));
    let record = &reports("/tmp/r-12-12.3-4-u-100%")[0];
    assert!(
        record["job"] == "12" && record["step"] == "3" && record["time"].is_string(),
        "{record}"
    );
    sh("touch /tmp/roots");
    assert!(launch("ummunotify run --report roots true").1.contains("Put %j or %u in the name"));
    assert!(sh("ummunotify run -q --report /proc/self/fd/1 rcache").ends_with("}\n"));
}

#[test]
#[parallel]
fn the_doctor_foresees_a_programs_caches() {
    for (before, program, wanted) in [
        ("", "ucp", "UCX 1.18.1 would be watched ("),
        (FUTURE, "ucp", "UCX 1.99.9 would be watched ("),
        (INLINED, "ucp", "UCX 1.99.9 would be replaced ("),
        ("UCX_RCACHE_ENABLE=no", "ucp", "UCX 1.18.1 would be uncached ("),
        ("", "elder", "UCX 1.18.1 would be uncached ("),
        ("", "fabric-static", "libfabric in fabric-static would be replaced ("),
        ("", "mpi", "Open MPI 5.0.7 would be watched ("),
        ("", "mpi", "libfabric 2.1 would be watched"),
        ("", "handwritten", "handwritten would be checked ("),
        ("FI_MR_CACHE_MONITOR=Disabled", "fabric", "libfabric 2.1 would be uncached ("),
        ("", "ucp train.py --steps 3", "UCX 1.18.1 would be watched ("),
        ("", "ucp --json", r#""state": "watched""#),
        ("", "true", "it loads none by itself"),
    ] {
        prints(&format!("{before} ummunotify doctor {program}"), &[wanted]);
    }
    let wheel = "/tmp/venv/lib/python3.13/site-packages/wheel.libs";
    let output = prints(
        &format!(
            "mkdir -p /tmp/venv/bin {wheel} && ln -sf /usr/bin/python3 /tmp/venv/bin && \
             cp -a $STAGE/twin/libuc* {wheel} && LD_LIBRARY_PATH={wheel} ummunotify doctor /tmp/venv/bin/python3"
        ),
        &[&format!("UCX 1.18.9 would be watched, if it is chosen ({wheel}/")],
    );
    assert!(!output.contains("UCX 1.18.1 would"), "{output}");
    prints("! ummunotify doctor no-such-program", &["cannot find the program"]);
    assert!(!sh("ummunotify run --help").contains("--json"));
}
