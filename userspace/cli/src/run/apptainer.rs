//! Takes the job's protection into an Apptainer image that has nothing of ours.
//!
//! The switches go in as variables, so every image is safe. The command and the preload are bound in,
//! with a script that Apptainer runs there first, and that uses them only if the image can load them.

use super::{is_required, Installation};
use std::{env, ffi::OsString, path::Path};
use ummunotify::DEVICE_PATH;
use ummunotify_stacks::{
    edits,
    environment::{self, Plan, LAUNCHER, OPTIONS, TALLY},
    verdict::job::Job,
    Switch,
};

const INSIDE: &str = "/.ummunotify";

/// A command line that starts a program in an image.
pub struct Start {
    /// What the names of the runtime's variables start with.
    prefix: &'static str,
    action: String,
    options: Vec<String>,
}

impl Start {
    /// `file` must be the runtime.
    pub fn of(file: &Path, arguments: &[OsString]) -> Option<Self> {
        let is_singularity = file.canonicalize().ok()?.ends_with("singularity");
        let mut words = arguments.iter().map(|word| word.to_string_lossy().into_owned());
        let action = words.find(|word| !word.starts_with('-') && !word.contains(['/', '.']))?;
        let prefix = if is_singularity { "SINGULARITY" } else { "APPTAINER" };
        ["exec", "run", "shell"].contains(&&*action).then(|| Self {
            prefix,
            action,
            options: options(words),
        })
    }

    fn has(&self, letters: &str, names: &[&str]) -> bool {
        let is_it = |option: &String| match option.strip_prefix("--") {
            Some(name) => names.contains(&name.trim_end_matches("=true")),
            None => {
                option.contains(|letter| letters.contains(letter)) && !option.contains(['/', '='])
            }
        };
        let is_set = |name: &&str| {
            let value = env::var(format!("{}_{}", self.prefix, name.to_uppercase()));
            value.is_ok_and(|value| ummunotify::is_on(value.as_bytes()))
        };
        self.options.iter().any(is_it) || names.iter().any(is_set)
    }

    fn set_inside(&self, name: &[u8], value: &[u8]) {
        // The runtime would evaluate any other value. Those go in by themselves, if at all.
        let is_plain =
            |text: &[u8]| text.iter().all(|it| it.is_ascii_graphic() && !b"\"$'\\`".contains(it));
        if is_plain(name) && is_plain(value) {
            let [name, value] = [name, value].map(String::from_utf8_lossy);
            env::set_var(format!("{}ENV_{name}", self.prefix), &*value);
        }
    }

    /// Sets this process's variables for the runtime. It fails, with the reason, if the image will be
    /// no more than safe.
    pub fn prepare(&self, ours: &Installation, keeps_caches: bool) -> Result<(), &'static str> {
        let (host, marker) = (edits::current(), format!("{}ENV_", self.prefix));
        let given = host.iter().filter_map(|entry| entry.strip_prefix(marker.as_bytes()));
        let entries = host.iter().map(Vec::as_slice).chain(given).map(environment::split);
        let is_ours = |name: &[u8]| {
            Switch::named(name).is_some() || OPTIONS.iter().any(|it| it.as_bytes() == name)
        };
        let inside =
            std::collections::BTreeMap::from_iter(entries.filter(|(name, _)| is_ours(name)));
        inside.iter().for_each(|(name, value)| self.set_inside(name, value));
        let inside =
            Vec::from_iter(inside.into_iter().map(|(name, value)| [name, value].join(&b'=')));
        for (name, value) in edits::of(&inside, Plan::Protect { preload: None, keeps_caches }) {
            match value {
                Some(value) => self.set_inside(&name, &value),
                None => env::remove_var(format!("{marker}{}", String::from_utf8_lossy(&name))),
            }
        }
        self.bind(ours)
    }

    fn bind(&self, ours: &Installation) -> Result<(), &'static str> {
        let set = |name: &str, value: &str| self.set_inside(name.as_bytes(), value.as_bytes());
        let mut files = vec![
            (ours.command.clone(), format!("{INSIDE}/ummunotify:ro")),
            (ours.preload.clone(), format!("{INSIDE}/{}:ro", super::PRELOAD)),
            (
                ours.command.with_file_name("../share/ummunotify/in-image.sh"),
                "/.singularity.d/env/99-ummunotify.sh:ro".into(),
            ),
        ];
        if self.has("w", &["writable"]) {
            return Err(
                "nothing can be bound into a --writable image: drop that, or use --writable-tmpfs",
            );
        } else if files.iter().any(|(path, _)| {
            !path.exists() || path.to_str().is_none_or(|it| it.contains([',', ':']))
        }) {
            return Err("our files cannot be bound into its image: install them all, under a path with no comma");
        }
        set(LAUNCHER, &format!("{INSIDE}/ummunotify"));
        if let Some(tally) = env::var_os(TALLY).filter(|path| Path::new(path).exists()) {
            files.push((tally.into(), format!("{INSIDE}/tally")));
            set(TALLY, &format!("{INSIDE}/tally"));
        }
        // Otherwise the host's /dev is there, and a bind would cover the device with a nodev copy.
        if self.has("cC", &["contain", "containall", "compat"]) && Path::new(DEVICE_PATH).exists() {
            files.push((DEVICE_PATH.into(), DEVICE_PATH.into()));
        }

        let job = Job::current();
        let speaks = !job.is_quiet && job.rank.unwrap_or(0) == 0;
        set("UMMUNOTIFY_IMAGE_ACTION", &self.action);
        set(
            "UMMUNOTIFY_IMAGE_OTHERWISE",
            if is_required() {
                "stop"
            } else if speaks {
                "say"
            } else {
                "nothing"
            },
        );
        if !self.has("eC", &["cleanenv", "containall", "compat"]) {
            let preloads = env::var("LD_PRELOAD").unwrap_or_default();
            let theirs = preloads
                .split([' ', ':'])
                .filter(|path| !environment::is_a_preload(path.as_bytes()));
            set("UMMUNOTIFY_IMAGE_PRELOADS", &Vec::from_iter(theirs).join(":"));
        }

        let name = format!("{}_BIND", self.prefix);
        let theirs = [name.as_str(), "SINGULARITY_BIND"]
            .iter()
            .find_map(|name| env::var(name).ok())
            .unwrap_or_default();
        let ours =
            Vec::from_iter(files.iter().map(|(from, to)| format!("{}:{to}", from.display())));
        let theirs =
            theirs.split(',').filter(|bind| !bind.is_empty() && !ours.iter().any(|it| it == bind));
        let binds = Vec::from_iter(theirs.chain(ours.iter().map(String::as_str))).join(",");
        env::remove_var("SINGULARITY_BIND");
        env::set_var(name, binds);
        Ok(())
    }
}

/// The options before the image. We do not know which take a value, so any word after one may be that.
fn options(words: impl Iterator<Item = String>) -> Vec<String> {
    let (mut options, mut may_be_a_value) = (Vec::new(), false);
    for word in words {
        let is_an_image = word.ends_with(".sif")
            || word.contains("://")
            || Path::new(&word).join(".singularity.d").is_dir();
        if word.starts_with('-') {
            may_be_a_value = !word.contains('=');
            options.push(word);
        } else if is_an_image || !std::mem::take(&mut may_be_a_value) {
            break;
        }
    }
    options
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_programs_own_options_are_not_the_runtimes() {
        let of = |line: &str| super::options(line.split(' ').map(Into::into)).join(" ");
        assert_eq!(of("-B /data --pwd=/ -e app.sif -c"), "-B --pwd=/ -e");
        assert_eq!(of("--nv folder sh -c x"), "--nv");
        assert_eq!(of("folder -w"), "");
    }
}
