//! Stack traces, under `--trace`: where a buffer was registered, and where it was changed.
//!
//! The module signals a thread that changes a watched page, and the signal arrives as that call
//! returns. The handler posts its stack, and waits until the helper has given that to the misses which
//! name this thread. So the record is written before the program can go on, and crash.

use super::{causes::name_of, python, work_through_the_queue};
use crate::{
    host::{self, callers, keeping_errno, Caller, Object, MOST_CALLERS},
    pins::Watcher,
};
use nix::sys::signal::{sigaction, SaFlags, SigAction, SigHandler, SigSet, Signal::SIGURG};
use std::{
    sync::{
        atomic::{AtomicU32, AtomicUsize, Ordering::*},
        Arc,
    },
    time::{Duration, Instant},
};
use ummunotify_launch::options::{self, TRACE};
use ummunotify_report::{
    verdict::{
        self,
        misses::{self, BuildIds},
    },
    Frame, PythonStack,
};

/// Where a thread was.
#[derive(Clone, Default)]
pub(crate) struct Trace {
    pub(super) callers: Vec<Caller>,
    pub(super) python: Option<PythonStack>,
}

/// Where a traced registration was made, and in which mapping.
pub(crate) struct Origin {
    pub(super) trace: Trace,
    pub(super) mapping: Option<String>,
}

impl Origin {
    #[cold]
    pub(crate) fn here(address: usize) -> Arc<Self> {
        let python = python::request().then(python::awaited).flatten();
        let trace = Trace { callers: theirs(callers()), python };
        Arc::new(Self { trace, mapping: host::mapping_at(address).map(name_of) })
    }
}

/// The thread may hold a lock that the helper needs.
const PATIENCE: Duration = Duration::from_millis(500);

const FREE: u32 = 0;
const FILLING: u32 = u32::MAX;

pub(super) struct Post {
    /// The thread whose stack it holds, or one of the two values above.
    thread: AtomicU32,
    frames: [AtomicUsize; MOST_CALLERS],
}

static POSTS: [Post; 64] = [const {
    Post { thread: AtomicU32::new(FREE), frames: [const { AtomicUsize::new(0) }; MOST_CALLERS] }
}; 64];

/// A post that the helper is dealing with. Dropping it lets its thread go on.
pub(super) struct Posted {
    pub(super) thread: u32,
    post: &'static Post,
}

impl Posted {
    pub(super) fn callers(&self) -> Vec<Caller> {
        let frames = self.post.frames.iter().map(|frame| frame.load(Relaxed));
        // After our own frames comes the one that returns from a signal.
        theirs(frames.take_while(|&frame| frame != 0)).into_iter().skip(1).collect()
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        self.post.thread.store(FREE, Release);
    }
}

pub(super) fn posted() -> Vec<Posted> {
    let all = POSTS.iter().map(|post| (post.thread.load(Acquire), post));
    let full = all.filter(|(thread, _)| ![FREE, FILLING].contains(thread));
    full.map(|(thread, post)| Posted { thread, post }).collect()
}

/// Gives each stack trace to the changes that its thread has made, which must have been drained. A thread
/// that has lost patience and posted two gets neither.
pub(super) fn hand_out(watcher: &Watcher, posted: Vec<Posted>) {
    // Another thread may be listing those changes.
    work_through_the_queue(watcher);
    for post in &posted {
        let is_alone = posted.iter().filter(|other| other.thread == post.thread).count() == 1;
        let python = (post.thread == std::process::id()).then(python::awaited).flatten();
        let trace =
            if is_alone { Trace { callers: post.callers(), python } } else { Trace::default() };
        misses::note_trace(
            post.thread,
            |build_ids| locate(&trace.callers, build_ids),
            trace.python.as_ref(),
        );
        let _ = watcher.table().map(|mut table| table.checked.note_trace(post.thread, &trace));
    }
    verdict::flush();
}

extern "C" fn on_signal(_: libc::c_int) {
    let Some(watcher) = Watcher::get().filter(|it| it.monitor.check_process().is_ok()) else {
        return;
    };
    let is_taken =
        |post: &&Post| post.thread.compare_exchange(FREE, FILLING, Acquire, Relaxed).is_ok();
    let Some((helper, post)) =
        watcher.helper().and_then(|it| Some((it, POSTS.iter().find(is_taken)?)))
    else {
        return;
    };
    host::uncancelled(|| {
        keeping_errno(|| {
            let (me, began) = (nix::unistd::gettid().as_raw() as u32, Instant::now());
            let frames = callers().chain(std::iter::repeat(0));
            post.frames.iter().zip(frames).for_each(|(to, from)| to.store(from, Relaxed));
            python::request();
            post.thread.store(me, SeqCst);
            helper.ring();
            while post.thread.load(Acquire) == me && began.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_micros(20));
            }
        })
    });
}

/// Whether the user wants stack traces.
pub(crate) fn is_wanted() -> bool {
    options::is_on(TRACE)
}

/// Takes the signal, if that is free. Returns whether it has.
pub(crate) fn listen() -> bool {
    // The first trace loads the unwinder, which a handler must not do.
    callers().count();
    python::prepare();
    let ours = SigAction::new(SigHandler::Handler(on_signal), SaFlags::SA_RESTART, SigSet::empty());
    let is_free = || {
        let mut old = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: It only fills in the old action, for which zeros are valid too.
        let old = unsafe {
            (libc::sigaction(libc::SIGURG, std::ptr::null(), old.as_mut_ptr()), old.assume_init()).1
        };
        [libc::SIG_DFL, libc::SIG_IGN, on_signal as *const () as usize].contains(&old.sa_sigaction)
    };
    if is_free() {
        // SAFETY: The handler touches only atomics and the unwinder, and we are never unloaded.
        return unsafe { sigaction(SIGURG, &ours) }.is_ok();
    }
    verdict::warn(
        "--trace cannot show where a buffer is changed, since the program handles SIGURG itself",
    );
    false
}

/// Those of `frames` that are not ours.
pub(super) fn theirs(frames: impl Iterator<Item = Caller>) -> Vec<Caller> {
    let ours = Object::ours().map(|ours| ours.span).unwrap_or_default();
    frames.filter(|frame| !ours.contains(frame)).collect()
}

/// Turns addresses into places in files, which `ummunotify report` can look up.
pub(super) fn locate(callers: &[Caller], build_ids: &mut BuildIds) -> Vec<Frame> {
    let locate = |&caller: &Caller| {
        let Some(object) = Object::holding(caller) else { return ("".into(), caller as u64) };
        let path =
            std::path::absolute(object.path()).unwrap_or_default().to_string_lossy().into_owned();
        build_ids.extend(object.build_id().map(|id| (path.clone(), id)));
        (path.into(), caller.wrapping_sub(object.base) as u64)
    };
    callers.iter().map(locate).collect()
}
