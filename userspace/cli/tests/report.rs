//! `ummunotify report`, on files as they reach it.

use serde_json::{json, Value};
use std::process::Command;

/// What release 0.1.1 wrote for a job of two ranks, an unknown UCX, and a program with no transport.
const FORMAT_1: &str = include_str!("format-1.jsonl");

/// What release 0.2.0 wrote for a traced job of two ranks, and for a transport that it stopped.
const FORMAT_2: &str = include_str!("format-2.jsonl");

/// The exit status, standard output and standard error.
fn report(options: &[&str], bytes: impl AsRef<[u8]>) -> (i32, String, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ummunotify"));
    let output = command.arg("report").args(options).arg(file.path()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn summary(bytes: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&report(&["--json"], bytes).1).unwrap()
}

/// A record with one miss in `mapping`.
fn record(rank: u64, mapping: &str, used_again: bool) -> String {
    let miss = json!({
        "holder": "cache", "name": mapping, "start": 4096, "end": 8192, "mapping": mapping,
        "change": "truncated", "used_again": used_again, "times": 1, "time": "",
        "changed_at": [[mapping, 16], [env!("CARGO_BIN_EXE_ummunotify"), 16]],
    });
    let rest = json!({
        "id": rank.to_string(), "verdict": "protected", "rank": rank, "host": mapping, "pid": 1,
        "program": mapping, "job": mapping, "caches": [], "unprotected": [], "missed": 1, "misses": [miss],
    });
    format!("{{\"format\":2,{}\n", &rest.to_string()[1..])
}

#[test]
fn the_first_format_is_read_whole() {
    let summary = summary(FORMAT_1);
    assert_eq!(
        summary["verdicts"],
        json!({ "protected": 2, "not_protected": 1, "nothing_to_protect": 1 })
    );
    assert_eq!([&summary["unusable"], &summary["ranks_with_misses"]], [&json!([]), &json!([0, 1])]);
    let lines = FORMAT_1.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let missed = lines.filter_map(|line| line["caches"][0]["missed"].as_u64()).sum::<u64>();
    assert!(missed > 0 && summary["missed"] == missed);
    assert!(report(&[], FORMAT_1).1.contains("UCX 1.99.9 is unknown: "));
}

#[test]
fn the_second_format_is_read_whole() {
    let summary = summary(FORMAT_2);
    assert_eq!(summary["verdicts"], json!({ "protected": 2, "not_protected": 1 }));
    assert_eq!([&summary["unusable"], &summary["missed"]], [&json!([]), &json!(2)]);
    let stored = FORMAT_2.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    for miss in stored.flat_map(|record| record["misses"].as_array().unwrap().clone()) {
        let mut buffers = summary["buffers"].as_array().unwrap().iter();
        let buffer = buffers.find(|it| it["holder"] == miss["holder"]).unwrap();
        for (field, value) in miss.as_object().unwrap() {
            match value.as_array() {
                Some(frames) => assert_eq!(buffer[field].as_array().unwrap().len(), frames.len()),
                None => assert_eq!(&buffer[field], value),
            }
        }
    }
}

#[test]
fn a_long_log_is_refused_and_much_damage_is_counted() {
    let (status, _, errors) =
        report(&[], "srun: error: a line of some other log\n".repeat(200_000));
    assert!(
        status == 1 && errors.lines().count() == 1 && errors.contains("hold no record"),
        "{errors}"
    );

    let whole = record(0, "x", false);
    let (status, out, errors) = report(&[], whole[..90].repeat(20_000) + &whole);
    assert!(status == 0 && errors.lines().count() == 20, "{errors}");
    assert!(out.contains("1 change was missed") && out.contains("20000 lines could not"), "{out}");
}

#[test]
fn one_line_of_a_program_is_one_entry_whatever_its_buffers() {
    let worker = |pid: u64| {
        let mut record = serde_json::from_str::<Value>(&record(pid, "/home/app", false)).unwrap();
        let libc = (0..10 + pid).map(|at| json!(["/usr/lib/libc.so.6", at]));
        let miss = &mut record["misses"][0];
        miss["changed_at"] =
            libc.chain([json!(["/home/app", 0x99]), json!(["/home/app", pid])]).collect();
        miss["end"] = json!(8192 * pid);
        (record["rank"], record["pid"]) = (Value::Null, json!(pid));
        format!("{record}\n")
    };
    let (_, out, _) = report(&[], String::from_iter((1..=3).map(worker)));
    assert!(out.matches("\nOn ").count() == 1 && out.contains("On 3 processes, first 1 "), "{out}");
    assert!(out.contains("#11 (app+0x99") && out.matches("libc.so").count() == 1, "{out}");
}

#[test]
fn a_file_gives_the_same_however_it_was_saved() {
    let clean = [FORMAT_1, &record(5, "é", true)].concat();
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\n\n \n\u{feff}"),
        clean.replace('\n', ""),
        [&*clean, &record(5, "é", true)].concat(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(summary(bytes), summary(&clean));
    }
}

#[test]
fn each_line_that_cannot_be_used_is_named_and_the_rest_count() {
    let [a, b, c] = [0, 1, 2].map(|rank| record(rank, "x", false));
    let later = a.replace(":2,", ":9,");
    let text = format!("{}{b}srun: error\n{{}}\n{later}{c}{}", &a[..90], &a[..9]);
    let (status, out, errors) = report(&[], text);
    let lines = Vec::from_iter(errors.lines().map(|line| line.split_once(", line ").unwrap().1));
    let wanted = [
        "1: its record is cut off",
        "2: it is no record",
        "3: it is no record: missing",
        "4: it has format 9",
        "6: its record",
    ];
    assert!(
        lines.len() == 5 && lines.iter().zip(wanted).all(|(line, start)| line.starts_with(start)),
        "{errors}"
    );
    assert!(status == 0 && out.contains("2 changes were missed, on ranks 1-2."), "{out}");
    assert!(matches!(report(&[], "\n"), (1, _, errors) if errors.contains("no record")));
}

#[test]
fn fail_on_miss_passes_only_what_is_known_to_be_clean() {
    let clean = FORMAT_1.lines().last().unwrap();
    let status = |text: &str| report(&["--fail-on-miss"], text).0;
    assert_eq!([clean, FORMAT_1, &format!("{clean}\n{{")].map(status), [0, 1, 1]);
}

#[test]
fn a_large_job_fits_on_a_screen_with_the_worst_first() {
    let text = String::from_iter(
        (0..10_000).map(|rank| record(2 * rank, &format!("b{}", rank % 99), rank == 50)),
    );
    let (_, out, _) = report(&[], text);
    assert!(out.lines().count() < 40 && out.lines().all(|line| line.len() < 200), "{out}");
    assert!(out.split("\nOn ").nth(1).unwrap().contains("in b50,"), "{out}");
    assert!(
        out.contains("not found here") && out.contains("rebuilt since") == has_a_build_id(),
        "{out}"
    );
}

fn has_a_build_id() -> bool {
    blazesym::helper::read_elf_build_id(env!("CARGO_BIN_EXE_ummunotify")).unwrap().is_some()
}

#[test]
fn names_stay_text() {
    for options in [&[][..], &["--json"]] {
        let (_, out, _) = report(options, record(0, "\x1b[2J\u{9b}\u{202e}\r\nx", true));
        assert!(
            out.contains("[2J")
                && !out.contains(['\x1b', '\u{9b}', '\u{202e}', '\r'])
                && !out.contains("\nx"),
            "{out}"
        );
    }
}
