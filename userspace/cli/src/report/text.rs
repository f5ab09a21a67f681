//! The summary, for people. Unless they ask for all of it, it fits on one screen.

use super::{
    count,
    summary::{Buffer, Summary},
    symbols::{users_python_frames, Place},
};
use std::{collections::BTreeSet, fmt, io::Write, rc::Rc};
use tabwriter::TabWriter;
use ummunotify_report::{verdict::escape_controls, Change, Holder, PythonStack, Verdict};

const MOST_CACHES: usize = 6;
const MOST_FRAMES: usize = 6;
const MOST_IN_A_LIST: usize = 8;
/// No more buffers are begun after this many lines of them.
const LINES_OF_BUFFERS: usize = 20;

fn list(items: Vec<String>) -> String {
    let more = items.len().saturating_sub(MOST_IN_A_LIST);
    let shown = items[..items.len() - more].join(", ");
    if more == 0 {
        return shown;
    }
    format!("{shown} and more")
}

/// As in "ranks 0-3, 7".
fn ranks(all: &BTreeSet<u64>) -> Option<String> {
    let sorted = Vec::from_iter(all.iter().copied());
    let runs = sorted.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if all.len() == 1 { "rank" } else { "ranks" };
    (!all.is_empty()).then(|| format!("{noun} {}", list(runs.collect())))
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.function.iter().try_for_each(|function| write!(f, "{function} "))?;
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}"),
            _ => {
                let note = self.note.map(|note| format!(", {note}")).unwrap_or_default();
                write!(f, "({}+{:#x}{note})", self.object_name(), self.offset)
            }
        }
    }
}

impl Summary {
    fn most(&self, usual: usize) -> usize {
        if self.shows_all {
            return usize::MAX;
        }
        usual
    }

    fn heading(&self) -> Vec<String> {
        let mut first = count(self.processes, "process", "processes");
        first += &format!(" on {}", count(self.hosts, "host", "hosts"));
        if !self.steps.is_empty() {
            first += &format!(", in job {}", list(self.steps.iter().cloned().collect()));
        }
        if let (Some(from), Some(until)) = (&self.from, &self.until) {
            first += &format!(", from {from} to {until}");
        }
        let verdicts = self.verdicts.iter().map(|(verdict, number)| match verdict {
            Verdict::Protected => format!("{number} protected"),
            Verdict::NotProtected => format!("{number} NOT protected"),
            Verdict::NothingToProtect => format!("{number} with nothing to protect"),
            Verdict::Undecided => format!("{number} undecided"),
        });
        let mut second = list(verdicts.collect()) + ".";
        if self.unfinished > 0 {
            second +=
                &format!(" {} did not exit in order, so the counts may be low.", self.unfinished);
        }
        vec![first + ".", second]
    }

    fn table(&self) -> Vec<String> {
        let shown = self.caches.iter().take(self.most(MOST_CACHES));
        let mut table = TabWriter::new(Vec::new());
        let _ = writeln!(table, "\nCACHE\tSTATE\tPROCESSES\tREGISTERED\tCHANGED\tMISSED");
        for it in shown.clone() {
            let (name, missed) =
                (escape_controls(&it.name), it.missed.map_or("-".into(), |it| it.to_string()));
            let counts = [it.processes, it.registered, it.changed].map(|it| it.to_string());
            let _ = writeln!(table, "{name}\t{}\t{}\t{missed}", it.state, counts.join("\t"));
        }
        let table = table.into_inner().unwrap_or_default();
        let mut lines = Vec::from_iter(String::from_utf8_lossy(&table).lines().map(String::from));
        if shown.len() < self.caches.len() {
            lines.push(format!("--all shows {} more.", self.caches.len() - shown.len()));
        }
        for it in shown.clone() {
            let rare = [
                (it.device, "of GPU or other device memory, which is its own job to keep fresh"),
                (it.outlived, "that peers could still use after their memory had been freed"),
            ];
            lines.extend(rare.iter().filter(|it| it.0 > 0).map(|(number, what)| {
                format!(
                    "{} had {} {what}.",
                    it.name,
                    count(*number, "registration", "registrations")
                )
            }));
        }
        lines.extend(shown.filter_map(|it| {
            let place = ranks(&it.ranks).map(|ranks| format!(" on {ranks}")).unwrap_or_default();
            Some(format!("{} is {}{place}: {}", it.name, it.state, it.reason.as_ref()?))
        }));
        lines
    }

    /// It starts at the call that the user's code made, and then shows only that code.
    fn trace(
        &self,
        heading: &str,
        places: &[Rc<Place>],
        python: Option<&PythonStack>,
    ) -> Vec<String> {
        let in_python = users_python_frames(python)
            .map(|(function, file, line)| format!("    {function} {file}:{line}"));
        let in_python = Vec::from_iter(in_python.take(self.most(MOST_FRAMES)));
        // The interpreter's own frames tell nothing.
        let most = if in_python.is_empty() { MOST_FRAMES } else { 0 };
        let is_main = |place: &Rc<Place>| place.function.as_deref() == Some("main");
        let end = places.iter().position(is_main).filter(|_| !self.shows_all);
        let first = places.iter().position(|place| place.is_the_users());
        let is_shown = |&at: &usize| match first {
            _ if self.shows_all => true,
            Some(first) => at + 1 == first || places[at].is_the_users(),
            None => !places[at..].iter().take(2).all(|place| place.is_in_a_transport()),
        };
        let numbers = (0..end.map_or(places.len(), |at| at + 1)).filter(is_shown);
        let lines = numbers.take(self.most(most)).map(|at| format!("    #{at} {}", places[at]));
        let heading = (!places.is_empty()).then(|| format!("  {heading}:"));
        heading.into_iter().chain(lines).chain(in_python).collect()
    }

    fn buffer(
        &self,
        Buffer { miss, host, pid, processes, .. }: &Buffer,
        place: Option<String>,
    ) -> Vec<String> {
        let place = place.unwrap_or(match processes {
            1 => format!("process {pid}"),
            _ => format!("{processes} processes, first {pid}"),
        });
        let name = &miss.name;
        let effect = match (miss.holder, miss.used_again == Some(true)) {
            (Holder::Cache, true) => {
                format!(
                    "{name} then asked for it again. Without us, it would have got the old pages."
                )
            }
            (Holder::Cache, false) => format!("{name} did not ask for it again."),
            (Holder::Window, _) => "It was in a live window, which kept the old pages.".into(),
            (Holder::Transport, true) => {
                format!("{name} kept the old pages, and posted work over them.")
            }
            (Holder::Transport, false) => format!("{name} kept the old pages."),
        };
        let times = count(miss.times, "time", "times");
        vec![String::new(), format!("On {place} ({host}), {times}: {miss}."), format!("  {effect}")]
    }

    fn misses(&self) -> Vec<String> {
        if self.missed == 0 {
            return vec![String::new(), "No change is known to have been missed.".into()];
        }
        let processes = count(self.processes_with_misses, "process", "processes");
        let place = ranks(&self.ranks_with_misses).unwrap_or(processes);
        let total = count(self.missed, "change was", "changes were");
        let (mut lines, mut rest) =
            (vec![String::new(), format!("{total} missed, on {place}.")], self.buffers.iter());
        while lines.len() < self.most(LINES_OF_BUFFERS) {
            let Some(buffer) = rest.next() else { break };
            lines.extend(self.buffer(buffer, ranks(&buffer.ranks)));
            lines.extend(self.trace(
                "It was registered here",
                &buffer.registered_at,
                buffer.miss.registered_in_python.as_ref(),
            ));
            lines.extend(self.trace(
                "It was changed here",
                &buffer.changed_at,
                buffer.miss.changed_in_python.as_ref(),
            ));
            let is_ours = !matches!(buffer.miss.change, Change::AnotherProcess | Change::Kernel);
            if is_ours && buffer.changed_at.is_empty() && !buffer.registered_at.is_empty() {
                lines.push("  No stack trace of the change could be taken.".into());
            }
        }
        let is_traced = self.buffers.iter().any(|buffer| !buffer.registered_at.is_empty());
        let notes = [
            (
                rest.len() > 0,
                format!("--all shows {} more.", count(rest.len(), "buffer", "buffers")),
            ),
            (
                self.of_format_1 > 0,
                "Records of format 1 name no buffer, and count harmless events too.".into(),
            ),
            (!is_traced, "To learn where, use `ummunotify run --trace`.".into()),
        ];
        let notes = Vec::from_iter(notes.into_iter().filter(|note| note.0).map(|note| note.1));
        lines.extend((!notes.is_empty()).then(String::new).into_iter().chain(notes));
        lines
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = if self.caches.is_empty() { Vec::new() } else { self.table() };
        let lost = (self.unusable_count > 0).then(|| {
            format!("{} not be used.", count(self.unusable_count, "line could", "lines could"))
        });
        let lines = [self.heading(), table, self.misses()].into_iter().flatten().chain(lost);
        lines.into_iter().try_for_each(|line| writeln!(f, "{}", escape_controls(&line)))
    }
}
