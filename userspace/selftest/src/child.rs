//! Runs code in another process.

use crate::Obstacle;
use nix::{
    sys::{
        signal::Signal,
        wait::{waitpid, WaitStatus},
    },
    unistd::{self, ForkResult},
};
use serde::{de::DeserializeOwned, Serialize};
use std::{
    fs::File,
    panic::{catch_unwind, AssertUnwindSafe},
};

/// It only turns a hang into a message.
const TIME_LIMIT_SECONDS: u32 = 150;

/// Runs `body` in a forked child, so that neither a crash nor a hang there can end the whole test.
///
/// No other thread of the caller may hold a lock that `body` takes, but for the allocator's.
pub fn isolated<T: Serialize + DeserializeOwned>(
    body: impl FnOnce() -> Result<T, Obstacle>,
) -> Result<T, Obstacle> {
    let (reader, writer) = unistd::pipe()?;
    // SAFETY: The child takes no lock but the allocator's, which glibc keeps usable.
    let ForkResult::Parent { child } = (unsafe { unistd::fork() })? else {
        unistd::alarm::set(TIME_LIMIT_SECONDS);
        if let Ok(result) = catch_unwind(AssertUnwindSafe(body)) {
            let _ = serde_json::to_vec(&result).map(|answer| unistd::write(writer, &answer));
        }
        // SAFETY: It has no preconditions.
        unsafe { libc::_exit(0) }
    };
    drop(writer);
    let answer = serde_json::from_reader(std::io::BufReader::new(File::from(reader)));
    let status = waitpid(child, None);
    answer.unwrap_or_else(|_| {
        Err(match status {
            // A filter of system calls, or a limit on huge pages.
            Ok(WaitStatus::Signaled(_, signal @ (Signal::SIGSYS | Signal::SIGBUS), _)) => {
                Obstacle::NotOffered(format!("the kernel answered with {signal}"))
            }
            Ok(WaitStatus::Signaled(_, Signal::SIGALRM, _)) => {
                Obstacle::Failed(format!("it did not end in {TIME_LIMIT_SECONDS} seconds"))
            }
            other => Obstacle::Failed(format!("it crashed: {other:?}")),
        })
    })
}
