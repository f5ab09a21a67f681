//! `ummunotify doctor`

mod builds;
mod io_uring;
mod program;

use crate::kernel;
use nix::sys::resource::{getrlimit, Resource, RLIM_INFINITY};
use serde::Serialize;
use std::{ffi::OsStr, fmt, fs, os::fd::AsRawFd, os::unix::fs::MetadataExt};
use ummunotify::{Error, Monitor, Policy, DEVICE_PATH};
use ummunotify_stacks::series_of;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warn,
    Fail,
    /// An earlier failure is in the way.
    Skip,
}

#[derive(Serialize)]
struct Finding {
    status: Status,
    detail: String,
    cure: Option<String>,
}

fn ok(detail: impl ToString) -> Finding {
    Finding { status: Status::Ok, detail: detail.to_string(), cure: None }
}

fn warn(detail: impl ToString, cure: impl ToString) -> Finding {
    Finding { status: Status::Warn, cure: Some(cure.to_string()), ..ok(detail) }
}

fn fail(detail: impl ToString, cure: impl ToString) -> Finding {
    Finding { status: Status::Fail, ..warn(detail, cure) }
}

fn skip(detail: &str) -> Finding {
    Finding { status: Status::Skip, ..ok(detail) }
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
pub struct Report {
    pub healthy: bool,
    checks: Vec<Check>,
    /// It is empty if a program was named.
    stacks: Vec<builds::Build>,
    program: Option<program::Program>,
}

pub fn examine(program: Option<&OsStr>, is_for_the_node: bool) -> Result<Report, String> {
    let (release, monitor) = (kernel::release(), Monitor::open());
    // A container can have the device, and no view of /sys.
    let is_outdated = matches!(monitor, Err(Error::OldDriver));
    let loaded = monitor.is_ok() || is_outdated || kernel::module_is_loaded();
    let kernel = check_kernel(&release, loaded);
    let module =
        if is_outdated { outdated_module() } else { check_module(&release, loaded, kernel.status) };
    let findings = [
        ("kernel", kernel),
        ("module", module),
        ("device", check_device(&monitor, loaded)),
        ("memlock", check_memlock()),
        (
            "round-trip",
            monitor.as_ref().map_or_else(|_| skip("needs the device"), check_round_trip),
        ),
        ("settings", check_settings()),
        ("io_uring", io_uring::check(&release)),
    ];
    let mut checks = Vec::from(findings.map(|(name, finding)| Check { name, finding }));
    checks.retain(|check| {
        !is_for_the_node || !["memlock", "settings", "io_uring"].contains(&check.name)
    });
    let no_device = monitor.err().map(|error| format!("on this node, {error}"));
    let program = program.map(|name| program::examine(name, no_device)).transpose()?;
    let healthy = checks.iter().all(|check| check.finding.status != Status::Fail)
        && program.as_ref().is_none_or(program::Program::can_start);
    let stacks = if program.is_none() && !is_for_the_node { builds::find() } else { Vec::new() };
    Ok(Report { healthy, checks, stacks, program })
}

fn check_kernel(release: &str, loaded: bool) -> Finding {
    if loaded {
        return ok(format!("Linux {release}"));
    }
    let (major, minor) = kernel::OLDEST;
    // RHEL 8 calls itself 4.18, and has had the notifiers that we need since 8.6.
    let is_too_old = || {
        series_of(release).is_some_and(|series| series < kernel::OLDEST)
            && kernel::has_function("mmu_notifier_register_v2") != Some(true)
    };
    match kernel::has_option(release, "CONFIG_MMU_NOTIFIER", "mmu_notifier_register") {
        None => warn(
            format!("cannot tell whether Linux {release} could load the module"),
            "look for CONFIG_MMU_NOTIFIER=y in its configuration",
        ),
        Some(false) => fail(
            format!("Linux {release} cannot load the module: it lacks CONFIG_MMU_NOTIFIER"),
            "boot a kernel that has it, as distributions' own kernels do",
        ),
        Some(_) if is_too_old() => warn(
            format!("the module may not build for Linux {release}"),
            format!("use Linux {major}.{minor}, RHEL 8.6 or later"),
        ),
        Some(_) => ok(format!("Linux {release} could load the module")),
    }
}

fn outdated_module() -> Finding {
    let version = kernel::module_version().map_or(String::new(), |it| format!(" ({it})"));
    fail(
        format!("the loaded module{version} is too old, and may show any user the physical addresses of pages"),
        "install this release's module, and reload it as root: `rmmod ummunotify; modprobe ummunotify`",
    )
}

fn check_module(release: &str, loaded: bool, kernel: Status) -> Finding {
    if loaded {
        return ok("loaded");
    }
    let (detail, cure) = if kernel == Status::Fail {
        ("not loaded", "change the kernel first")
    } else if kernel::module_is_installed(release) {
        ("installed, but not loaded", "run `modprobe ummunotify` as root")
    } else {
        (
            "not loaded, and not installed for this kernel",
            "install ummunotify-dkms or this kernel's ummunotify-modules package, \
             then run `modprobe ummunotify` as root",
        )
    };
    if kernel::refuses_unsupported_modules("/".as_ref()) {
        return fail(
            detail,
            format!("{cure}; this system loads only its vendor's modules, so first put `allow_unsupported_modules 1` in /etc/modprobe.d/10-unsupported-modules.conf"),
        );
    } else if kernel::demands_signatures() {
        return fail(
            detail,
            format!("{cure}; this kernel loads only modules signed by a key it trusts"),
        );
    }
    fail(detail, cure)
}

/// The module's parameters are not in sysfs.
fn max_regions(monitor: &Monitor) -> Option<u64> {
    let fdinfo = fs::read_to_string(format!("/proc/self/fdinfo/{}", monitor.as_raw_fd())).ok()?;
    fdinfo.lines().find_map(|line| line.strip_prefix("ummunotify-max-regions:\t")?.parse().ok())
}

fn check_device(monitor: &Result<Monitor, Error>, loaded: bool) -> Finding {
    let node = fs::metadata(DEVICE_PATH).map_or(DEVICE_PATH.into(), |node| {
        format!("{DEVICE_PATH} (mode {:04o}, group {})", node.mode() & 0o7777, node.gid())
    });
    match monitor {
        Ok(monitor) => match max_regions(monitor) {
            Some(limit) => ok(format!("{node} opens, with max_regions={limit}")),
            None => ok(format!("{node} opens")),
        },
        Err(Error::NotLoaded) if !loaded => skip("needs the module"),
        Err(Error::NotLoaded) => fail(
            format!("the module is loaded, but {DEVICE_PATH} is missing, or is not its node"),
            "pass the device into the container, or mount devtmpfs on /dev",
        ),
        Err(Error::PermissionDenied) => fail(
            format!("this user may not open {node}"),
            "join the group that owns it, or have the job's or container's device list allow it",
        ),
        Err(Error::MountedNodev) => fail(
            format!("{DEVICE_PATH} is on a nodev mount"),
            "with Apptainer, pass `--bind /dev/ummunotify` only together with --contain",
        ),
        Err(Error::OldDriver) => skip("needs this release's module"),
        Err(error) => fail(error, "check this process's limits on memory and open files"),
    }
}

fn check_memlock() -> Finding {
    const CURE: &str = "raise it: `ulimit -l unlimited`, memlock in limits.conf, \
                        or LimitMEMLOCK=infinity in the unit that starts jobs";
    const COMFORTABLE: u64 = 64 << 20;
    match getrlimit(Resource::RLIMIT_MEMLOCK).map(|(soft, _)| soft) {
        Ok(RLIM_INFINITY) => ok("unlimited"),
        Ok(0) => fail("0, so nothing can be pinned or cached", CURE),
        Ok(bytes @ ..COMFORTABLE) => {
            warn(format!("only {} KiB, so caches will stay small", bytes >> 10), CURE)
        }
        Ok(bytes) => ok(format!("{} MiB", bytes >> 20)),
        Err(errno) => warn(format!("cannot read the limit: {errno}"), "check it with `ulimit -l`"),
    }
}

fn check_settings() -> Finding {
    match ummunotify::check_environment().and_then(|()| Policy::from_environment()) {
        Ok(Policy::Off) => warn("UMMUNOTIFY_CACHE turns caching and protection off", "unset it"),
        Ok(_) => ok("the UMMUNOTIFY_ variables make sense"),
        Err(error) => fail(error, "correct the variable, or unset it"),
    }
}

/// Returns whether the unmap of a registered page was reported.
fn round_trip(monitor: &Monitor) -> std::io::Result<bool> {
    const COOKIE: u64 = 1;
    let mut page = memmap2::MmapMut::map_anon(4096)?;
    page[0] = 1;
    let start = page.as_ptr().addr();
    monitor.register(start..start + page.len(), COOKIE)?;
    drop(page);

    let (counted, mut read) = (monitor.changed(), false);
    monitor.process(|event| read |= event.cookie == COOKIE && event.unmapped)?;
    monitor.deregister(COOKIE)?;
    Ok(counted && read)
}

fn check_round_trip(monitor: &Monitor) -> Finding {
    match round_trip(monitor) {
        Ok(true) => ok("a page was registered and unmapped, and its event was read"),
        Ok(false) => fail(
            "the module missed an unmap",
            "unload it, so that no cache trusts it, and report the kernel's version",
        ),
        Err(error) => fail(error, "check the module's max_regions, and this job's memory limit"),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { name, finding } in &self.checks {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Warn => "WARN",
                Status::Fail => "FAIL",
                Status::Skip => "skip",
            };
            writeln!(f, "{status:5} {name:11} {}", finding.detail)?;
            if let Some(cure) = &finding.cure {
                writeln!(f, "{:17} cure: {cure}", "")?;
            }
        }
        self.stacks.iter().try_for_each(|build| build.fmt(f))?;
        self.program.iter().try_for_each(|program| program.fmt(f))
    }
}
