//! `ummunotify run`, and what it tells the user.

use super::*;
use vm_tests::command::{run, NOBODY};

/// The exit status, and both streams.
pub fn launch(script: &str) -> (i32, String) {
    run(NOBODY, &format!("cd /tmp; {{ {script}\n}} 2>&1"))
}

/// Starts `rcache` as these ranks of one new job.
fn ranks(numbers: &str, settings: &str) -> String {
    let job = format!("PMIX_NAMESPACE=job{}", fastrand::u64(..));
    launch(&format!("for r in {numbers}; do {job} PMIX_RANK=$r {settings} rcache; done")).1
}

#[test]
#[parallel]
fn it_passes_on_arguments_signals_and_the_exit_status() {
    let echo = "/usr/bin/printf '[%s]' --json 'a b' '' -- --quiet";
    for dashes in ["", "--"] {
        let expected = (0, "[--json][a b][][--][--quiet]".into());
        assert_eq!(launch(&format!("ummunotify run --quiet {dashes} {echo}")), expected);
    }
    assert_eq!(launch("ummunotify run -q sh -c 'exit 42'").0, 42);
    assert_eq!(launch("ummunotify run -q sh -c 'kill -USR1 $$'; exit $?").0, 128 + libc::SIGUSR1);
    for trap in ["", "trap '' PIPE;"] {
        let ignored = |run| launch(&format!("{trap} {run} grep SigIgn /proc/self/status"));
        assert_eq!(ignored("ummunotify run -q"), ignored(""));
    }
}

#[test]
#[parallel]
fn it_names_the_cause_when_it_cannot_start() {
    for (script, status, cause) in [
        ("ummunotify run no-such-program", 127, "no-such-program"),
        ("ummunotify run /etc/passwd", 126, "Permission denied"),
        ("ummunotify run --report /no/such/file true", 125, "/no/such/file"),
        ("UMMUNOTIFY_CACHE=sometimes ummunotify run true", 125, "auto, required or off"),
        ("UMMUNOTIFY_CACHE=off ummunotify run --require true", 125, "drop either"),
        ("ummunotify run --json true", 2, "--json"),
        ("ummunotify run", 2, "PROGRAM"),
    ] {
        let result = launch(script);
        assert!(result.0 == status && result.1.contains(cause), "{script}: {result:?}");
    }
}

#[test]
#[parallel]
fn it_finds_the_preload_beside_itself_and_keeps_another() {
    let script = "d=$(mktemp -d); mkdir $d/bin $d/lib; cp $STAGE/bin/ummunotify $d/bin
        $d/bin/ummunotify run true; echo $?
        cp -a $STAGE/libexec $d; cp -a $STAGE/lib/libummunotify-preload.so* $d/lib
        LD_PRELOAD=libm.so.6 $d/bin/ummunotify run -q printenv LD_PRELOAD | sed s,$d,HERE,";
    let (_, output) = launch(script);
    assert!(
        output.contains("is missing: install the preload with this command\n125\n"),
        "{output}"
    );
    assert!(output.ends_with("\nHERE/lib/libummunotify-preload.so.0:libm.so.6\n"), "{output}");
}

#[test]
#[parallel]
fn a_program_with_address_sanitizer_starts() {
    assert_eq!(sh("ummunotify run --quiet capi-asan"), sh("capi-asan"));
}

#[test]
#[parallel]
fn it_says_in_one_line_what_was_protected() {
    assert_eq!(launch("rcache"), (0, "cached, stale\n".into()));
    let line = "ummunotify: protected: UCX 1.18.1 test is watched (2 registered, 1 changed, 1 missed by its own hooks)\n";
    for program in ["rcache", "bash -c 'rcache; /bin/true; :'"] {
        let (status, output) = launch(&format!("ummunotify run {program}"));
        let (miss, rest) = output.split_once('\n').unwrap();
        assert!(miss.starts_with("ummunotify: UCX 1.18.1 test missed a change, and we caught it: "));
        assert_eq!((status, rest), (0, &*format!("cached, fresh\n{line}")));
    }
    assert_eq!(launch("ummunotify run --quiet rcache").1, "cached, fresh\n");
    assert!(launch("ummunotify run --require bash -c :")
        .1
        .starts_with("ummunotify: nothing to protect"));
    assert_eq!(launch("ummunotify run bash -c :").1, "");
}

#[test]
#[parallel]
fn a_process_that_uses_no_transport_gets_no_thread_and_no_descriptor() {
    let list = |run| launch(&format!("{run} ls /proc/self/fd /proc/self/task")).1.lines().count();
    assert_eq!(list("ummunotify run --quiet"), list(""));
}

#[test]
#[parallel]
fn rank_0_speaks_and_a_rank_with_news_does_once_for_its_node() {
    let output = ranks("2 0 1", "ummunotify run");
    let lines = Vec::from_iter(output.lines().filter(|line| line.starts_with("ummunotify:")));
    assert!(lines.len() == 2 && lines[1].starts_with("ummunotify: rank 0 on "), "{output}");
    assert!(lines[0].starts_with("ummunotify: rank 2 on ") && lines[0].contains("missed a change"));
    for _each_job in 0..2 {
        let output = ranks("5 6 7", "HEAP=1 ummunotify run --keep-caches");
        assert_eq!(output.matches("ummunotify:").count(), 1, "{output}");
        assert!(output.contains("rank 5 on ") && output.contains("NOT protected: UCX"), "{output}");
        assert_eq!(output.matches("stale").count(), 3, "{output}");
    }
}

#[test]
#[parallel]
fn the_report_has_a_line_for_each_process() {
    ranks("0 1", "ummunotify run --quiet --report 'a report'");
    launch("HEAP=1 ummunotify run --keep-caches --report 'a report' rcache");
    launch("ummunotify run --report 'a report' env -C / true");
    let lines = reports("/tmp/a report");
    let verdicts = Vec::from_iter(lines.iter().map(|line| &line["verdict"]));
    assert_eq!(verdicts, ["protected", "protected", "not_protected", "nothing_to_protect"]);
    assert_eq!([&lines[1]["rank"], &lines[1]["caches"][0]["missed"]], [1, 1]);
    assert!(lines[2]["unprotected"][0]["reason"].as_str().unwrap().contains("--keep-caches"));
}

#[test]
#[serial]
fn without_the_device_it_says_so_or_stops_before_the_program_starts() {
    let _module = Module::unloaded();
    let (status, output) = launch("ummunotify run rcache");
    assert!(status == 0 && output.contains("uncached, fresh"), "{output}");
    assert!(output.contains("safe, but slower") && output.contains("modprobe"), "{output}");
    let (_, output) = launch("ummunotify run --keep-caches rcache");
    assert!(output.contains("\ncached, stale") && output.contains("NOT protected"), "{output}");
    for required in ["ummunotify run --quiet --require", "UMMUNOTIFY_CACHE=Required ummunotify run"]
    {
        let (status, output) = launch(&format!("{required} echo started"));
        assert!(
            status == 125 && output.contains("modprobe") && !output.contains("started"),
            "{output}"
        );
    }
    assert_eq!(ranks("0 1 2", "ummunotify run --require").lines().count(), 1);
}

#[test]
#[parallel]
fn a_program_that_takes_no_preload_is_uncached() {
    for (program, reason) in [
        ("release-static", "linked statically"),
        ("client32", "32-bit"),
        ("mount", "set-user-ID"),
        ("elder", "is older than"),
    ] {
        let (status, output) = launch(&format!("ummunotify run --require {program}"));
        assert!(status == 125 && output.contains(reason), "{output}");
    }
    let (status, output) = launch("ummunotify run release-static");
    assert!(
        status == 0 && output.contains("is uncached") && output.ends_with("thread "),
        "{output}"
    );
}

#[test]
#[parallel]
fn turned_off_it_changes_nothing() {
    let with = |launcher| launch(&format!("UMMUNOTIFY_CACHE=' Off' {launcher} env | sort"));
    assert_eq!(with("ummunotify run --quiet --report /no/such/file"), with(""));
}

#[test]
#[parallel]
fn its_line_never_harms_the_program() {
    let (reader, writer) = nix::unistd::pipe().unwrap();
    drop(reader);
    for program in ["rcache", "pinner plain", "release-static"] {
        let mut command = std::process::Command::new("ummunotify");
        command.arg("run").args(program.split(' ')).stderr(writer.try_clone().unwrap());
        assert_eq!(command.output().unwrap().status.code(), Some(0), "{program}");
    }
    assert_eq!(sh("ummunotify run pinner plain /tmp/data && cat /tmp/data"), "done\n");
}

#[test]
#[serial]
fn the_doctor_lists_the_builds_and_whether_we_know_them() {
    let script = "LD_LIBRARY_PATH=$STAGE/future ummunotify doctor";
    let (status, report) = vm_tests::command::run_json(NOBODY, script);
    let builds = report["stacks"].as_array().unwrap().iter();
    let builds = Vec::from_iter(
        builds.map(|it| format!("{} {} {}", it["name"], it["version"], it["known"])),
    );
    for wanted in [
        r#""Open MPI" "5.0.7" true"#,
        r#""MPICH" "4.2.1" true"#,
        r#""libfabric" "2.1" true"#,
        r#""UCX" "1.99.9" true"#,
    ] {
        assert!(status == 0 && builds.iter().any(|build| build == wanted), "{builds:#?}");
    }
}
