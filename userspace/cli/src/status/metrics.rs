//! The status, in Prometheus's text format.

use super::{Process, Report};
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder};

struct Metrics(Registry);

impl Metrics {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntGaugeVec> {
        let gauge = IntGaugeVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
        self.0.register(Box::new(counter.clone())).map(|()| counter)
    }
}

/// Each is summed over the processes with the same labels. A label for the process id would make a
/// new series for every rank of every job.
type Sum = (&'static str, &'static str, fn(&Process) -> u64);
const SUMS: [Sum; 6] = [
    ("processes", "Processes that have the device open.", |process| (process.files > 0).into()),
    ("files", "Their open files of the device.", |process| process.files),
    ("regions", "Their watched regions.", |process| process.regions),
    ("pending_events", "Their regions with an unread event.", |process| process.pending),
    ("pinned_bytes", "All the memory that they have pinned.", |process| process.pinned_bytes),
    ("missed_changes", "The changes that their transports did not see.", |process| process.missed),
];

fn labels(process: &Process) -> [&str; 3] {
    [&process.user, process.slurm_job_name.as_deref().unwrap_or(""), &process.command]
}

pub fn prometheus(report: &Report) -> Result<String> {
    const NO_LABELS: &[&str] = &[];
    let metrics = Metrics(Registry::new_custom(Some("ummunotify".into()), None)?);
    let single = |name, help, value: i64| {
        metrics.gauge(name, help, &[]).map(|gauge| gauge.with_label_values(NO_LABELS).set(value))
    };
    single("module_loaded", "Whether the module is loaded.", report.module_loaded.into())?;
    single(
        "unreadable_processes",
        "Processes that could not be looked into.",
        report.unreadable as i64,
    )?;

    let limits = metrics.gauge("limit", "The module's parameters.", &["name"])?;
    report
        .limits
        .0
        .iter()
        .for_each(|(name, &value)| limits.with_label_values(&[name]).set(value as i64));
    if let Some(totals) = &report.totals {
        let changes = metrics.counter("changes_total", "Changes to watched memory.", &["kind"])?;
        changes.with_label_values(&["unmapped"]).inc_by(totals.changes.unmapped);
        changes.with_label_values(&["replaced"]).inc_by(totals.changes.replaced);
        changes.with_label_values(&["filtered"]).inc_by(totals.changes.filtered);
        let refused =
            metrics.counter("refused_watches_total", "Watches that the module refused.", &[])?;
        refused.with_label_values(NO_LABELS).inc_by(totals.refused);
    }
    for (name, help, value) in SUMS {
        let gauge = metrics.gauge(name, help, &["user", "slurm_job", "command"])?;
        for process in &report.processes {
            gauge.with_label_values(&labels(process)).add(value(process) as i64);
        }
    }
    let help = "Processes under the launcher, by the state of their worst cache.";
    let launched =
        metrics.gauge("launched_processes", help, &["user", "slurm_job", "command", "state"])?;
    for (process, state) in
        report.processes.iter().filter_map(|it| Some((it, it.state?.to_string())))
    {
        launched.with_label_values(&[&labels(process)[..], &[&state]].concat()).inc();
    }
    TextEncoder::new().encode_to_string(&metrics.0.gather())
}
