//! A small RDMA transport in two processes, run with a naive cache, with none, and with ours.
//!
//! The sender RDMA-writes checksummed messages from heap, mmap and System V buffers that it keeps
//! freeing and reusing. It fails unless only the naive cache corrupts messages, and ours needs few
//! registrations.

mod buffer;
mod link;
mod segment;

use buffer::{Buffer, Source};
use link::{Link, Result};
use segment::{Header, Segment};
use std::{
    collections::HashMap,
    ops::Range,
    process::{Child, Command, ExitCode},
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
    time::Duration,
};
use ummunotify::{backend::verbs::Verbs, Access, Backend, Cache, Policy};

const MESSAGE: usize = 8 << 10;
/// How often each kind of buffer is freed and allocated again.
const LIVES: usize = 4;
const MESSAGES_PER_LIFE: usize = 20;
const MESSAGES: usize = 3 * LIVES * MESSAGES_PER_LIFE;

/// Waits for the other side to reach `step`, or to go away.
fn wait_for(header: &Header, step: usize, mut is_alive: impl FnMut() -> bool) -> bool {
    while header.step.load(Acquire) < step {
        if !is_alive() {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    true
}

fn receive(segment: &Segment) -> Result<()> {
    let (header, mut link) = (segment.header(), Link::open()?);
    let mut inbox = vec![0u8; MESSAGE];
    let address = inbox.as_mut_ptr().expose_provenance();
    let cache = Cache::builder(Verbs::new(link.domain.clone())).build()?;
    // SAFETY: The sender writes only the inbox, and only while we wait for it.
    let region = unsafe { cache.get(address..address + MESSAGE, Access::REMOTE_WRITE)? };
    link.connect(header.sender.get())?;
    header.receiver.set(link.endpoint);
    header.inbox.store(address, Relaxed);
    header.inbox_key.store(region.rkey(), Relaxed);

    let sender = std::os::unix::process::parent_id();
    let mut step = 2;
    loop {
        header.step.store(step, Release);
        if !wait_for(header, step + 1, || std::os::unix::process::parent_id() == sender) {
            return Ok(());
        }
        let intact = crc32fast::hash(&inbox) == header.checksum.load(Relaxed);
        header.corrupt.fetch_add(usize::from(!intact), Relaxed);
        step += 2;
    }
}

struct Sender {
    segment: Segment,
    link: Link,
    receiver: Child,
    sources: [Source; 3],
}

impl Sender {
    fn start() -> Result<Self> {
        let (mut segment, link) = (Segment::create()?, Link::open()?);
        let sources = [Source::Heap, Source::Mmap, Source::Segment(segment.carve(buffer::SIZE)?)];
        segment.header().sender.set(link.endpoint);
        segment.header().step.store(1, Release);
        let receiver =
            Command::new(std::env::current_exe()?).arg(segment.id.to_string()).spawn()?;
        let mut sender = Self { segment, link, receiver, sources };
        sender.await_answer(1)?;
        sender.link.connect(sender.segment.header().receiver.get())?;
        Ok(sender)
    }

    fn await_answer(&mut self, step: usize) -> Result<()> {
        let is_alive = || matches!(self.receiver.try_wait(), Ok(None));
        Ok(wait_for(self.segment.header(), step + 1, is_alive)
            .then_some(())
            .ok_or("the receiver died")?)
    }

    /// Sends all the messages. `register` returns a range's key, and whatever keeps it valid.
    /// Returns how many arrived corrupt.
    fn run<G>(
        &mut self,
        mut register: impl FnMut(Range<usize>) -> Result<(u32, G)>,
    ) -> Result<usize> {
        let mut message = [0; MESSAGE];
        for source in self.sources.repeat(LIVES) {
            let mut buffer = Buffer::new(source)?;
            for _ in 0..MESSAGES_PER_LIFE {
                fastrand::fill(&mut message);
                let range = buffer.fill(&message);
                let (key, _guard) = register(range.clone())?;
                let header = self.segment.header();
                self.link.write(
                    range,
                    key,
                    header.inbox.load(Relaxed),
                    header.inbox_key.load(Relaxed),
                )?;
                header.checksum.store(crc32fast::hash(&message), Relaxed);
                let step = header.step.fetch_add(1, Release) + 1;
                self.await_answer(step)?;
            }
        }
        Ok(self.segment.header().corrupt.swap(0, Relaxed))
    }

    /// Returns the corrupt messages and the registrations.
    fn run_naively(&mut self) -> Result<(usize, usize)> {
        let (verbs, mut regions) = (Verbs::new(self.link.domain.clone()), HashMap::new());
        let corrupt = self.run(|range| {
            if !regions.contains_key(&range) {
                // SAFETY: The device only reads.
                let region = unsafe { verbs.register(range.clone(), Access::READ)? };
                regions.insert(range.clone(), region);
            }
            Ok((regions[&range].lkey(), ()))
        })?;
        Ok((corrupt, regions.len()))
    }

    fn run_with(&mut self, policy: Policy) -> Result<(usize, usize)> {
        let cache = Cache::builder(Verbs::new(self.link.domain.clone())).policy(policy).build()?;
        let corrupt = self.run(|range| {
            // SAFETY: The device reads only this range, and we wait for it with the handle held.
            let handle = unsafe { cache.get(range, Access::READ)? };
            Ok((handle.lkey(), handle))
        })?;
        Ok((corrupt, cache.stats().registrations as usize))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.receiver.kill().and_then(|()| self.receiver.wait());
    }
}

fn compare() -> Result<()> {
    let mut sender = Sender::start()?;
    let naive = sender.run_naively()?;
    let none = sender.run_with(Policy::Off)?;
    let ours = sender.run_with(Policy::Required)?;
    println!("{:<12} {:>8} {:>8} {:>14}", "cache", "messages", "corrupt", "registrations");
    for (name, (corrupt, registrations)) in [("naive", naive), ("none", none), ("ummunotify", ours)]
    {
        println!("{name:<12} {MESSAGES:>8} {corrupt:>8} {registrations:>14}");
    }
    let as_expected = naive.0 > 0 && none == (0, MESSAGES) && ours.0 == 0 && ours.1 <= MESSAGES / 5;
    Ok(as_expected.then_some(()).ok_or("that is not the expected outcome")?)
}

fn main() -> ExitCode {
    let result = match std::env::args().nth(1).map(|id| id.parse()) {
        None => compare(),
        Some(Ok(id)) => Segment::attach(id).and_then(|segment| receive(&segment)),
        Some(Err(_)) => Err("run it with no arguments".into()),
    };
    result.map_or_else(
        |error| {
            eprintln!("transport: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
