//! Takes the job's protection into an Apptainer image that has nothing of ours.
//!
//! The switches go in as variables, so every image is safe. The command and the preload are bound in,
//! with a script that Apptainer runs there first, and that uses them only if the image can load them.

use super::Installation;
use std::{env, ffi::OsString, path::Path};
use ummunotify::DEVICE_PATH;
use ummunotify_launch::{
    edits,
    environment::{self, Plan},
    job::Job,
    options::{self, is_required, IN_A_CONTAINER as INSIDE, LAUNCHER},
};
use ummunotify_stacks::{Switch, WAS};

/// The options whose value may be the next word.
const LETTERS_WITH_A_VALUE: &str = "BHoSsW";
const NAMES_WITH_A_VALUE: &str = "add-caps app apply-cgroups authfile bind blkio-weight blkio-weight-device cdi-dirs \
    cpu-shares cpus cpuset-cpus cpuset-mems cwd device dns docker-host drop-caps env env-file fusemount home \
    hostname memory memory-reservation memory-swap mount netns-path network network-args no-mount overlay \
    pem-path pid-file pids-limit pwd runscript-timeout scratch security shell workdir";

/// A command line that starts a program in an image.
pub struct Start {
    /// What the names of the runtime's variables start with.
    prefix: &'static str,
    action: String,
    /// Each letter or name, with its value.
    options: Vec<(String, String)>,
}

impl Start {
    /// `file` must be the runtime.
    pub fn of(file: &Path, arguments: &[OsString]) -> Option<Self> {
        let is_singularity = file.canonicalize().ok()?.ends_with("singularity");
        let mut words = arguments.iter().map(|word| word.to_string_lossy().into_owned());
        let action = words.find(|word| !word.starts_with('-') && !word.contains(['/', '.']))?;
        let action = if action == "instance" {
            words.next().filter(|it| it == "start" || it == "run").and(Some("run".into()))?
        } else {
            action
        };
        let prefix = if is_singularity { "SINGULARITY" } else { "APPTAINER" };
        ["exec", "run", "shell", "test"].contains(&&*action).then(|| Self {
            prefix,
            action,
            options: options(words),
        })
    }

    fn has(&self, letters: &str, names: &[&str]) -> bool {
        let is_it = |(name, value): &(String, String)| {
            (names.contains(&&**name) || name.len() == 1 && letters.contains(name))
                && value != "false"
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
            Switch::named(name).is_some()
                || name.starts_with(WAS.as_bytes())
                || options::ALL.iter().any(|it| it.as_bytes() == name)
        };
        let inside =
            std::collections::BTreeMap::from_iter(entries.filter(|(name, _)| is_ours(name)));
        inside.iter().for_each(|(name, value)| self.set_inside(name, value));
        let inside =
            Vec::from_iter(inside.into_iter().map(|(name, value)| [name, value].join(&b'=')));
        for (name, value) in
            edits::on_this_node(&inside, Plan::Protect { preload: None, keeps_caches }, false)
        {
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
        let theirs = Vec::from_iter(
            theirs.split(',').filter(|bind| !bind.is_empty() && !ours.iter().any(|it| it == bind)),
        );
        // Inside, the runtime lists every bind's destination in that variable, for the images of later jobs.
        let given = self
            .options
            .iter()
            .filter(|(name, _)| name == "B" || name == "bind")
            .flat_map(|it| it.1.split(','));
        let destinations =
            theirs.iter().copied().chain(given).map(|bind| bind.split(':').nth(1).unwrap_or(bind));
        set("UMMUNOTIFY_IMAGE_BINDS", &Vec::from_iter(destinations).join(","));
        let binds =
            Vec::from_iter(theirs.into_iter().chain(ours.iter().map(String::as_str))).join(",");
        env::remove_var("SINGULARITY_BIND");
        env::set_var(name, binds);
        Ok(())
    }
}

/// The options before the image.
fn options(mut words: impl Iterator<Item = String>) -> Vec<(String, String)> {
    let mut options = Vec::new();
    while let Some(word) = words.next().filter(|word| word.starts_with('-')) {
        if let Some(long) = word.strip_prefix("--") {
            let (name, value) = long
                .split_once('=')
                .map_or((long, None), |(name, value)| (name, Some(value.into())));
            let next =
                || NAMES_WITH_A_VALUE.split(' ').any(|it| it == name).then(|| words.next())?;
            options.push((name.into(), value.or_else(next).unwrap_or_default()));
            continue;
        }
        for (at, letter) in word.char_indices().skip(1) {
            if LETTERS_WITH_A_VALUE.contains(letter) {
                let attached = Some(word[at + 1..].trim_start_matches('=').to_owned())
                    .filter(|it| !it.is_empty());
                options
                    .push((letter.into(), attached.or_else(|| words.next()).unwrap_or_default()));
                break;
            }
            options.push((letter.into(), String::new()));
        }
    }
    options
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_programs_own_options_are_not_the_runtimes() {
        let of = |line: &str| {
            let options = super::options(line.split(' ').map(Into::into));
            Vec::from_iter(options.into_iter().map(|(name, value)| name + &value)).join(" ")
        };
        assert_eq!(of("-B /data --pwd=/ -eB/www app.sif -c"), "B/data pwd/ e B/www");
        assert_eq!(of("--nv a.simg -c x -w 4"), "nv");
        assert_eq!(of("--overlay o.img -w folder"), "overlayo.img w");
        assert_eq!(of("folder -w"), "");
    }
}
