//! The programs that a launched job starts.

use super::{launcher::launch, *};

#[test]
#[parallel]
fn the_protection_and_the_options_survive_an_emptied_environment() {
    let ways = "execv execvp execve execvpe execl execlp execle fexecve execveat posix_spawn \
                posix_spawnp vfork system popen";
    for way in ways.split_whitespace() {
        let output =
            sh(&format!("ummunotify run -q --report /tmp/followed start {way} $STAGE/bin/rcache"));
        assert_eq!(output, "cached, fresh\n", "{way}");
        assert!(reports("/tmp/followed").iter().any(|it| it["state"] == "watched"), "{way}");
    }
}

#[test]
#[parallel]
fn arguments_and_the_rest_of_the_environment_are_passed_on() {
    for way in ["execl", "execlp", "execle", "posix_spawnp"] {
        assert_eq!(sh(&format!("ummunotify run -q start {way} /usr/bin/echo 'a b'")), "a b\n");
    }
    let output =
        sh("ummunotify run -q env -i A='b c' LD_PRELOAD=libm.so.6 UCX_RCACHE_ENABLE=y env");
    for wanted in
        ["A=b c\n", ":libm.so.6\n", "\nUCX_RCACHE_ENABLE=nO\n", "FI_MR_CACHE_MAX_SIZE=01\n"]
    {
        assert!(output.contains(wanted), "{output}");
    }
}

#[test]
#[parallel]
fn a_program_that_cannot_load_the_preload_does_not_get_it() {
    assert_eq!(sh("ummunotify run -q sh -c 'client32; :'"), sh("client32"));
    let output = prints("ummunotify run sh -c 'elder; :'", &["elder is uncached", "is older than"]);
    assert!(output.matches(": right").count() == 2 && !output.contains("watched"), "{output}");
    stops("ummunotify run --require sh -c elder", "elder is uncached");
}

#[test]
#[parallel]
fn a_helper_that_uses_no_transport_never_stops_the_job() {
    let (status, output) =
        launch("ummunotify run --require sh -c 'mount --version && release-static'");
    assert!(status == 0 && !output.contains("uncached"), "{output}");
}

#[test]
#[parallel]
fn a_part_of_the_job_can_turn_us_off() {
    prints("ummunotify run -q env UMMUNOTIFY_CACHE=off ucp", &["WRONG"]);
}
