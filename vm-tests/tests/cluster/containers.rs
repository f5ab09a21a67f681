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
    let output =
        has(batch("alice", "-N2", &script), true, &["nO", "protected: 2 processes on 2 nodes"]);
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
    let [safe, preload] =
        ["safe", "preload"].map(|name| format!("--device ummunotify/host={name}"));
    has(podman(&preload, GLIBC, "/bin/rcache"), true, &["cached, fresh", "protected: UCX"]);
    has(
        podman(&safe, GLIBC, "/.ummunotify/ummunotify run --require /bin/rcache"),
        true,
        &["protected: UCX"],
    );
    has(podman(&safe, MUSL, "/bin/show UCX_RCACHE_ENABLE"), true, &["nO"]);
}
