//! Two nodes under Slurm, for `make test-cluster`. These run as root on the first.

mod containers;
mod jobs;
mod plugin;
mod upkeep;

use std::{fs, path::Path};
use vm_tests::{command::run, eventually, process::sh};

const SHARE: &str = "/usr/local/share/ummunotify";

/// Sets up Open MPI over UCX and Soft-RoCE.
const MPI: &str = ". $CHECKOUT/vm-tests/soft-roce.env; export OMPI_MCA_pml=ucx OMPI_MCA_btl=self \
                   OMPI_MCA_osc=ucx OMPI_MCA_mpi_yield_when_idle=1 SLURM_MPI_TYPE=pmix SLURM_WAIT=30";

/// Runs `script` as from a login shell, whose memlock limit is small. Returns its status and all its output.
fn login(user: &str, script: &str) -> (i32, String) {
    fs::write("/tmp/login", format!(". $1/settings; cd; {script}")).unwrap();
    let user = format!("setpriv --reuid {user} --regid users --clear-groups --reset-env");
    run(0, &format!("ulimit -l 64; {user} bash /tmp/login $SHARED </dev/null 2>&1"))
}

/// Submits a script, and returns the job's status and its output.
fn batch(user: &str, options: &str, script: &str) -> (i32, String) {
    fs::write("/tmp/batch", format!("#!/bin/bash\n. $SHARED/settings\n{script}\n")).unwrap();
    submit(user, &format!("{options} /tmp/batch"))
}

/// `sbatch --wait` would look ever more seldom.
fn submit(user: &str, arguments: &str) -> (i32, String) {
    let script = format!(
        "{MPI}; job=$(sbatch --parsable -o out-%j {arguments}) || exit
         while [ -n \"$(squeue -h -j $job)\" ]; do sleep 1; done
         cat out-$job; scontrol show job $job | grep -q ExitCode=0:0"
    );
    login(user, &script)
}

#[track_caller]
fn has((status, output): (i32, String), succeeds: bool, wanted: &[&str]) -> String {
    let lacking = Vec::from_iter(wanted.iter().filter(|text| !output.contains(**text)));
    assert!(
        (status == 0) == succeeds && lacking.is_empty(),
        "status {status}, and no {lacking:?}:\n{output}"
    );
    output
}

fn on_n2(script: &str) {
    let file = Path::new(&std::env::var("SHARED").unwrap()).join("n2.command");
    fs::write(file.with_extension("new"), script)
        .and(fs::rename(file.with_extension("new"), &file))
        .unwrap();
    eventually("the second node obeys", || fs::read(&file).is_err());
}

fn on_both(script: &str) {
    sh(script);
    on_n2(script);
}

/// A change to one or both nodes, which is undone when this is dropped.
struct Change(fn(&str), &'static str);

impl Change {
    fn new(on: fn(&str), script: &str, undo: &'static str) -> Self {
        on(script);
        Self(on, undo)
    }

    fn plugin() -> Self {
        let script = "echo 'include /etc/slurm/plugstack.conf.d/*.conf' >/etc/slurm/plugstack.conf";
        Self::new(on_both, script, ": >/etc/slurm/plugstack.conf")
    }

    fn no_module_on_n2() -> Self {
        Self::new(
            on_n2,
            "rmmod ummunotify",
            "insmod $UMMUNOTIFY_KO; scontrol update NodeName=n2 State=RESUME 2>/dev/null",
        )
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        self.0(self.1);
    }
}
