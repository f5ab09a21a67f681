//! Gets the records out of files that may have been joined, cut off, or saved by another program.

use serde::Serialize;
use std::{
    collections::HashMap,
    fmt,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};
use ummunotify_stacks::report::{size, Record, FORMAT};

const LARGEST_FILE: u64 = 1 << 30;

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

fn bytes_of(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path)?),
    };
    let (mut bytes, is_large) =
        (Vec::new(), path.metadata().is_ok_and(|it| it.len() > LARGEST_FILE));
    if is_large || source.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? as u64 > LARGEST_FILE {
        return Err(io::Error::other(format!("it is over {}: split it", size(LARGEST_FILE))));
    }
    Ok(bytes)
}

/// The first record in `text` or why there is none, and what follows that.
fn next(text: &str) -> (Result<Record, String>, &str) {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Record>();
    // A writer that was killed leaves no newline, so the next record may be on this line.
    let later = |start| text.match_indices(start).map(|(at, _)| at).find(|&at| at > 0);
    let rest = || STARTS.into_iter().filter_map(later).min().map_or("", |at| &text[at..]);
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

/// A process that is there twice, as when a file is, counts once, with its latest record.
pub fn all(paths: &[PathBuf]) -> Result<(Vec<Record>, Vec<Unusable>), String> {
    let (mut records, mut places, mut unusable) =
        (Vec::<Record>::new(), HashMap::new(), Vec::new());
    for path in paths {
        let file = path.to_string_lossy();
        let bytes = bytes_of(path).map_err(|error| format!("cannot read {file}: {error}"))?;
        for (index, mut rest) in encoding_rs::UTF_8.decode(&bytes).0.lines().enumerate() {
            loop {
                // A network file system can leave zeros where a node has died.
                rest = rest.trim_start_matches([' ', '\t', '\r', '\0', '\u{feff}']);
                if rest.is_empty() {
                    break;
                }
                let (record, more) = next(rest);
                rest = more;
                match record {
                    Err(reason) => {
                        unusable.push(Unusable { file: file.to_string(), line: index + 1, reason })
                    }
                    Ok(record) => {
                        match record.id.clone().map(|id| *places.entry(id).or_insert(records.len()))
                        {
                            Some(at) if at < records.len() && records[at].time > record.time => {}
                            Some(at) if at < records.len() => records[at] = record,
                            _ => records.push(record),
                        }
                    }
                }
            }
        }
    }
    Ok((records, unusable))
}
