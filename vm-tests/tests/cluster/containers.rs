//! Images that have nothing of ours: one with glibc 2.28 and UCX, and one with musl.

use super::*;

const GLIBC: &str = "$STAGE/images/glibc";
const MUSL: &str = "$STAGE/images/musl";

#[test]
fn an_apptainer_image_is_stale_without_us_and_protected_with_us() {
    has(login("alice", &format!("apptainer exec {GLIBC} rcache")), true, &["cached, stale"]);
    let protected = ["cached, fresh", "protected: UCX 1.18"];
    has(submit("alice", &format!("{SHARE}/job-in-image.sh {GLIBC} rcache")), true, &protected);
    for command in [
        format!("--require apptainer exec --containall {GLIBC} rcache"),
        format!("apptainer exec -e {GLIBC} sh -c rcache"),
        format!("--require sh -c 'apptainer run {GLIBC} rcache; :'"),
    ] {
        has(login("bob", &format!("ummunotify run {command}")), true, &protected);
    }
}

#[test]
fn an_image_that_cannot_load_the_preload_starts_and_is_safe() {
    let command = format!("apptainer exec --cleanenv {MUSL} show UCX_RCACHE_ENABLE");
    has(login("bob", &format!("ummunotify run {command}")), true, &["nO", "safe, but slower"]);
    has(login("bob", &format!("ummunotify run --require {command}")), false, &["so the job stops"]);
}

#[test]
fn the_plugin_reaches_into_an_image() {
    let _plugin = Change::plugin();
    let script =
        format!("srun apptainer exec {GLIBC} rcache; apptainer exec {MUSL} show UCX_RCACHE_ENABLE");
    let output = has(
        batch("alice", "-N2", &script),
        true,
        &["nO", "on n1: protected: UCX", "this image cannot load"],
    );
    assert!(!output.contains("cannot be preloaded"), "{output}");
}

#[test]
fn a_bind_that_hides_the_device_is_named_as_the_cause() {
    let command = format!("ummunotify run apptainer exec --bind /dev/ummunotify {GLIBC} rcache");
    has(login("bob", &command), true, &["uncached, fresh", "nodev"]);
}

#[test]
fn podman_takes_the_cdi_file() {
    let podman = |device: &str, image: &str, command: &str| {
        let script = format!(
            "rm -rf /run/image; cp -r {image} /run/image
             podman --root /run/pod --storage-driver vfs --cgroup-manager cgroupfs --events-backend none \
                 run --rm --network none {device} --rootfs /run/image {command} 2>&1"
        );
        run(0, &script)
    };
    let [safe, launcher, preload] =
        ["safe", "launcher", "preload"].map(|name| format!("--device ummunotify/host={name}"));
    has(podman(&preload, GLIBC, "/bin/rcache"), true, &["cached, fresh", "protected: UCX"]);
    has(
        podman(&launcher, GLIBC, "/.ummunotify/ummunotify run --require /bin/rcache"),
        true,
        &["protected: UCX"],
    );
    let _change = Change::new(|it| drop(sh(it)), "rmmod ummunotify", "insmod $UMMUNOTIFY_KO");
    has(podman(&safe, MUSL, "/bin/show UCX_RCACHE_ENABLE"), true, &["nO"]);
}

#[test]
fn an_instance_is_protected_and_a_job_from_an_image_inherits_no_bind_of_ours() {
    let script = format!(
        "ummunotify run apptainer instance start --containall {GLIBC} one
         ummunotify run apptainer exec instance://one rcache; apptainer instance stop one"
    );
    has(login("bob", &script), true, &["cached, fresh", "protected: UCX"]);
    let command = format!("ummunotify run -q apptainer exec -B /etc/hosts:/tmp/h {GLIBC} sh -c 'echo [$APPTAINER_BIND]' -c x -w 4");
    assert!(!has(login("bob", &command), true, &["[/tmp/h]"]).contains("writable"));
}

#[test]
fn a_charliecloud_image_is_protected_or_else_named() {
    let run = |options: &str, image: &str, command: &str| {
        login("bob", &format!("USER=bob ummunotify run {options} ch-run {image} -- {command}"))
    };
    has(run("--require", GLIBC, "/bin/rcache"), true, &["cached, fresh", "protected: UCX"]);
    has(run("", MUSL, "/bin/show UCX_RCACHE_ENABLE"), true, &["nO", "/bin/show is uncached"]);
    has(run("--require", MUSL, "/bin/show UCX_RCACHE_ENABLE"), false, &["the job stops"]);
    let _plugin = Change::plugin();
    has(
        login("bob", &format!("USER=bob srun ch-run {GLIBC} -- /bin/rcache")),
        true,
        &["protected: UCX"],
    );
}

/// Debian has neither enroot nor Pyxis. So this makes the mounts of our file, and then starts a task as they do.
#[test]
fn the_mounts_for_enroot_carry_the_plugin_and_the_prolog_into_an_image() {
    let inside = |image: &str, command: &str| {
        let mounts = format!(
            "export IMAGE=$(mktemp -d -p /run); cp -r {image}/. $IMAGE; mount --rbind /dev $IMAGE/dev; mount --rbind /proc $IMAGE/proc
             grep ^/ {SHARE}/enroot.fstab | while read -r from to _; do
                 [ -e $IMAGE$to ] || install -D /dev/null $IMAGE$to; [ ! -e $from ] || mount --bind $from $IMAGE$to; done"
        );
        fs::write("/tmp/enroot", format!("{mounts}\n{command} 2>&1")).unwrap();
        run(0, "unshare -m sh /tmp/enroot")
    };
    let task = "slurmstepd /usr/local/lib/ummunotify/spank.so";
    has(
        inside(GLIBC, &format!("OPTION=require {task} /bin/rcache")),
        true,
        &["cached, fresh", "protected: UCX"],
    );
    has(
        inside(MUSL, &format!("{task} /bin/show UCX_RCACHE_ENABLE")),
        true,
        &["nO", "safe, but slower"],
    );
    has(inside(MUSL, &format!("OPTION=require {task} /bin/show")), false, &["the job stops"]);
    let prolog = format!("chroot $IMAGE {SHARE}/task-prolog");
    has(inside(GLIBC, &prolog), true, &["export LD_PRELOAD=/.ummunotify/libummunotify-preload.so"]);
    assert!(!has(inside(MUSL, &prolog), true, &["safe, but slower", "UCX_RCACHE_ENABLE=nO"])
        .contains("LD_PRELOAD"));
}
