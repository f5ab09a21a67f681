//! `ummunotify task-prolog`: prints the launcher's changes to the environment, as Slurm's TaskProlog does.

use super::Installation;
use ummunotify::{Monitor, Policy};
use ummunotify_launch::{
    edits,
    environment::Plan,
    options::{self, BY_THE_SITE, KEEP, LAUNCH, LAUNCHER},
};
use ummunotify_report::verdict;

pub fn lines() -> Vec<u8> {
    // The script has kept that from this command.
    options::variable("UMMUNOTIFY_USERS_PRELOAD")
        .inspect(|list| std::env::set_var("LD_PRELOAD", list));
    let (policy, ours) = (Policy::from_environment().unwrap_or_default(), Installation::find());
    if policy == Policy::Required {
        let no_device = Monitor::open().err().map(|error| error.to_string());
        // The process ends here.
        ours.as_ref()
            .err()
            .or(no_device.as_ref())
            .inspect(|reason| verdict::uncached("this task", reason));
    }
    let preload = ours.as_ref().ok().map(|ours| ours.preload.as_os_str().as_encoded_bytes());
    let keeps_caches = options::is_on(KEEP);
    let plan =
        if policy == Policy::Off { Plan::Undo } else { Plan::Protect { preload, keeps_caches } };
    let mut edits = edits::on_this_node(&edits::current(), plan, false);
    if let Some(ours) = ours.as_ref().ok().filter(|_| policy != Policy::Off) {
        edits.insert(LAUNCH.into(), Some(BY_THE_SITE.into()));
        edits.insert(LAUNCHER.into(), Some(ours.command.as_os_str().as_encoded_bytes().into()));
    }
    let line = |(name, value): (Vec<u8>, Option<Vec<u8>>)| match value {
        Some(value) => [b"export ", &*name, b"=", &value].concat(),
        None => [b"unset ", &*name].concat(),
    };
    // Slurm would take the rest of such a value for another command.
    let lines = edits.into_iter().map(line).filter(|line| !line.contains(&b'\n'));
    let complaint = ours.as_ref().err().filter(|_| policy != Policy::Off);
    let lines =
        lines.chain(complaint.map(|it| format!("print ummunotify: safe, but slower: {it}").into()));
    lines.flat_map(|line| [line, b"\n".into()]).flatten().collect()
}
