//! Every stack, crossed with every way of losing the preload: the bytes, and the verdict's state.

use super::{mpi::*, *};

/// A job that sends from a buffer whose pages have changed.
pub struct Stack {
    /// What goes before the launcher.
    pub start: String,
    /// It is also a plugin, in `lib`.
    pub program: &'static str,
    pub scene: &'static str,
    /// Its state where nothing is lost.
    pub best: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Stock,
    Launched,
    /// A script sets `LD_PRELOAD` afresh.
    Wrapper,
    /// A program passes libc by, so that nothing can put the preload back, or say so.
    RawExec,
    Capability,
    DeepBind,
    NoModule,
}

pub const WAYS: [Way; 7] = [
    Way::Stock,
    Way::Launched,
    Way::Wrapper,
    Way::RawExec,
    Way::Capability,
    Way::DeepBind,
    Way::NoModule,
];

const REPORT: &str = "/tmp/states/report";

impl Stack {
    fn command(&self, way: Way) -> String {
        let Self { start, program, scene, .. } = self;
        let launcher = format!("{start} ummunotify run --report {REPORT}");
        match way {
            Way::Stock => format!("{start} {program} {scene}"),
            Way::Launched | Way::NoModule => format!("{launcher} {program} {scene}"),
            Way::Wrapper => format!("{launcher} sh -c 'LD_PRELOAD=libm.so.6 {program} {scene}; :'"),
            Way::RawExec => format!("{launcher} {UNLOADED} $STAGE/bin/{program} {scene}"),
            Way::Capability => format!(
                "cp $STAGE/bin/{program} /tmp/states/able; setcap cap_ipc_lock=ep /tmp/states/able
                cd /tmp/states; {AS_NOBODY} env HOME=$PWD {launcher} sh -c './able {scene}; :'"
            ),
            Way::DeepBind => {
                format!("{launcher} plugins deepbind '{scene}' $STAGE/lib/{program}.so")
            }
        }
    }

    /// Returns what was not as it should be.
    fn attempt(&self, way: Way) -> Option<String> {
        let _module = (way == Way::NoModule).then(Module::unloaded);
        sh(&format!("rm -f {REPORT}; touch {REPORT}; chmod 666 {REPORT}"));
        let output = over_soft_roce(&format!("{{ {}\n}} 2>&1 || echo FAILED", self.command(way)));
        let count =
            |words: [&str; 2]| words.map(|it| output.matches(it).count()).iter().sum::<usize>();
        let results = (count([": right", ": fresh"]), count([": WRONG", ": stale"]));
        let records = reports(REPORT);
        let caches = records.iter().flat_map(|record| {
            ["caches", "unprotected"].into_iter().flat_map(|list| record[list].as_array().unwrap())
        });
        // A cache that is on must have had work to do.
        let is_in_use = |cache: &&serde_json::Value| match cache["state"].as_str() {
            Some("watched") => cache["changed"].as_u64() > Some(0),
            Some("replaced") => {
                cache["changed"].as_u64() > Some(0) && cache["reused"].as_u64() > Some(0)
            }
            _ => true,
        };
        let mut states =
            Vec::from_iter(caches.filter(is_in_use).map(|it| it["state"].as_str().unwrap()));
        states.sort();
        states.dedup();

        let states = states.join(" and ");
        let is_as_wanted = match way {
            Way::Stock => results == (0, 2),
            Way::Launched | Way::Wrapper => results == (2, 0) && states == self.best,
            Way::RawExec => results == (2, 0) && !output.contains("ummunotify:"),
            Way::Capability => {
                results == (2, 0) && states == "uncached" && output.contains("setcap")
            }
            // UCX loads the library that pins by itself, and that one is bound to us.
            Way::DeepBind => {
                results == (2, 0)
                    && ["uncached", "replaced"].iter().any(|it| states.contains(it))
                    && !states.contains("unknown")
                    && !states.contains("watched")
            }
            Way::NoModule => {
                results == (2, 0) && states == "uncached" && output.contains("modprobe")
            }
        };
        let is_noisy =
            ["FAILED", "WARN", "ERROR", "nothing to protect"].iter().any(|it| output.contains(it));
        (!is_as_wanted || is_noisy)
            .then(|| format!("`{}` was {states:?}:\n{output}", self.command(way)))
    }
}

pub fn cross(stacks: &[Stack], ways: &[Way]) {
    // A capability counts only where the file system allows it.
    sh("mkdir -p /tmp/states; mountpoint -q /tmp/states || mount -t tmpfs -o mode=1777 none /tmp/states");
    let attempts = stacks.iter().flat_map(|stack| ways.iter().map(move |&way| (stack, way)));
    let failures = Vec::from_iter(attempts.filter_map(|(stack, way)| stack.attempt(way)));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[serial]
fn every_stack_is_right_however_the_preload_is_lost() {
    let stack = |start: String, program, scene, best| Stack { start, program, scene, best };
    cross(
        &[
            stack(String::new(), "ucp", "", "watched"),
            stack(FUTURE.into(), "ucp", "", "watched"),
            stack(INLINED.into(), "ucp", "", "replaced"),
            stack(String::new(), "fabric", "changes", "watched"),
            stack(open_mpi(PML_UCX), "mpi", "two-sided", "watched"),
            stack(open_mpi(BTL_UCT), "mpi", "two-sided", "watched"),
            stack(open_mpi(MTL_OFI), "mpi", "two-sided", "watched"),
            stack(format!("{MPICH} 2"), "mpi-mpich", "two-sided", "watched"),
        ],
        &WAYS,
    );
    // It has no form as a plugin.
    let ways = Vec::from_iter(WAYS.into_iter().filter(|&way| way != Way::DeepBind));
    cross(&[stack(String::new(), "fabric-static", "changes", "replaced")], &ways);
}
