//! Gets the records out of files that may have been joined, cut off, or saved by another program.

use crate::{size, Record, FORMAT};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Serialize;
use std::{
    collections::{HashMap, HashSet},
    fmt,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

const LARGEST_FILE: u64 = 1 << 30;

/// How many unusable lines are named. The rest are only counted.
const MOST_NAMED: usize = 20;

/// A file that has this many unusable lines before its first record is no report.
const MOST_BEFORE_A_RECORD: usize = 100_000;

/// How the records of each format start.
const STARTS: [&str; 2] = ["{\"format\":", "{\"caches\":"];

/// A line, or a part of one, that holds no record.
#[derive(Serialize)]
pub struct Unusable {
    file: String,
    line: usize,
    reason: String,
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}: {}", self.file, self.line, self.reason)
    }
}

/// All that some files hold.
#[derive(Default)]
pub struct Contents {
    /// The latest record of each process, with all of its missed changes.
    pub records: Vec<Record>,
    /// The first few.
    pub unusable: Vec<Unusable>,
    /// How many there are.
    pub unusable_count: usize,
    places: HashMap<String, usize>,
    /// The paths in stack traces, of which a large job has millions of copies.
    objects: HashSet<Arc<str>>,
}

/// The first record in `text` or why there is none, and what follows that.
fn next(text: &str) -> (Result<Record, String>, &str) {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Record>();
    // A writer that was killed leaves no newline, so the next record may be on this line.
    let is_a_start = |&at: &usize| at > 0 && STARTS.iter().any(|it| text[at..].starts_with(it));
    let rest =
        || text.match_indices('{').map(|it| it.0).find(is_a_start).map_or("", |at| &text[at..]);
    let reason = match stream.next() {
        Some(Ok(Record { format: Some(format), .. })) if format > FORMAT => {
            format!("it has format {format}, which needs a later ummunotify")
        }
        Some(Ok(record)) => return (Ok(record), &text[stream.byte_offset()..]),
        Some(Err(error)) if error.is_data() && text.starts_with('{') && rest().is_empty() => {
            format!("it is no record: {}", error.to_string().split(" at line").next().unwrap_or(""))
        }
        _ if text.starts_with('{') => "its record is cut off, or damaged".into(),
        _ => "it is no record".into(),
    };
    (Err(reason), rest())
}

impl Contents {
    /// Reads each file, or standard input for "-".
    pub fn of(paths: &[PathBuf]) -> Result<Self, String> {
        let mut contents = Self::default();
        for path in paths {
            contents
                .read(path)
                .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        }
        contents.leave_wrappers_out();
        Ok(contents)
    }

    /// A launcher and the scripts that it starts stand for their program. So of one launch's records
    /// with no cache only the last stays, and only if none has a cache.
    fn leave_wrappers_out(&mut self) {
        let launch = |record: &Record| Some((record.host.clone(), record.launch.clone()?));
        let mut best = HashMap::new();
        for (at, record) in self.records.iter().enumerate() {
            let rank = (record.state.is_some(), at);
            launch(record).into_iter().for_each(|it| {
                _ = best.entry(it).and_modify(|old| *old = rank.max(*old)).or_insert(rank)
            });
        }
        let mut positions = 0..;
        self.records.retain(|record| {
            let at = positions.next();
            record.state.is_some() || launch(record).is_none_or(|it| Some(best[&it].1) == at)
        });
    }

    fn read(&mut self, path: &Path) -> io::Result<()> {
        let too_large = || io::Error::other(format!("it is over {}: split it", size(LARGEST_FILE)));
        let source: Box<dyn Read> = match path.to_str() {
            Some("-") => Box::new(io::stdin()),
            _ if path.metadata()?.len() > LARGEST_FILE => return Err(too_large()),
            _ => Box::new(File::open(path)?),
        };
        let mut source = source.take(LARGEST_FILE + 1);
        let text = DecodeReaderBytesBuilder::new().build(&mut source);
        let mut most_unusable = self.unusable_count + MOST_BEFORE_A_RECORD;
        for (index, line) in BufReader::new(text).split(b'\n').enumerate() {
            if self.add_line(&String::from_utf8_lossy(&line?), path, index + 1) {
                most_unusable = usize::MAX;
            } else if self.unusable_count >= most_unusable {
                return Err(io::Error::other(format!(
                    "its first {MOST_BEFORE_A_RECORD} lines hold no record: pass what `ummunotify run --report` wrote"
                )));
            }
        }
        (source.limit() > 0).then_some(()).ok_or_else(too_large)
    }

    /// Returns whether it has held a record.
    fn add_line(&mut self, mut rest: &str, path: &Path, line: usize) -> bool {
        let mut has_a_record = false;
        loop {
            // A network file system can leave zeros where a node has died.
            rest = rest.trim_start_matches([' ', '\t', '\r', '\0', '\u{feff}']);
            if rest.is_empty() {
                return has_a_record;
            }
            let (record, more) = next(rest);
            (rest, has_a_record) = (more, has_a_record || record.is_ok());
            match record {
                Ok(record) => self.add(record),
                Err(reason) => {
                    self.unusable_count += 1;
                    if self.unusable.len() < MOST_NAMED {
                        self.unusable.push(Unusable {
                            file: path.to_string_lossy().into(),
                            line,
                            reason,
                        });
                    }
                }
            }
        }
    }

    fn add(&mut self, mut record: Record) {
        for trace in
            record.misses.iter_mut().flat_map(|it| [&mut it.registered_at, &mut it.changed_at])
        {
            trace.shrink_to_fit();
            for (object, _) in trace {
                match self.objects.get(object) {
                    Some(known) => *object = known.clone(),
                    None => _ = self.objects.insert(object.clone()),
                }
            }
        }
        let end = self.records.len();
        let at = record.id.clone().map_or(end, |id| *self.places.entry(id).or_insert(end));
        match self.records.get_mut(at) {
            Some(old) if (old.serial, &old.time) > (record.serial, &record.time) => {}
            Some(old) => {
                let is_updated = |number| record.misses.iter().any(|new| new.number == number);
                let earlier = std::mem::take(&mut old.misses).into_iter();
                let earlier = Vec::from_iter(
                    earlier.filter(|it| it.number.is_some() && !is_updated(it.number)),
                );
                record.misses.extend(earlier);
                record.misses.sort_by_key(|miss| miss.number);
                *old = record;
            }
            None => self.records.push(record),
        }
    }
}
