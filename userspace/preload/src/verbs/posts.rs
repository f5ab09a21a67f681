//! Looks at the work that is posted with checked registrations.
//!
//! `ibv_post_send` and its kin are inline, and call through tables in the device's context or in the
//! queue. We put functions of ours there, which jump straight on while nothing is suspect.

use super::ffi::*;
use crate::pins::{GenerationCheck, Watcher};
use std::{
    iter::successors,
    mem::transmute,
    ptr::NonNull,
    sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
};

/// The two words of the tracker's generation check. Until there is one, they say that nothing has changed.
static GENERATION: [AtomicPtr<AtomicU64>; 2] = {
    static WORDS: [AtomicU64; 2] = [AtomicU64::new(0), AtomicU64::new(1)];
    [
        AtomicPtr::new((&raw const WORDS[0]).cast_mut()),
        AtomicPtr::new((&raw const WORDS[1]).cast_mut()),
    ]
};

/// Each function takes at most four words, and returns at most one.
type Post = unsafe extern "C" fn(usize, usize, usize, usize) -> usize;

const SEND: usize = 0;
const RECEIVE: usize = 1;
const SET_ONE: usize = 2;
const SET_LIST: usize = 3;

/// The drivers' own functions, for each of those kinds. A driver has a few of each.
static REAL: [[AtomicUsize; 8]; 4] = [const { [const { AtomicUsize::new(0) }; 8] }; 4];

/// # Safety
///
/// As for the driver's function that it stands in for.
unsafe extern "C" fn post<const KIND: usize, const AT: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
) -> usize {
    // SAFETY: Both words are never freed. The slot was filled before we took that function's place,
    // and we pass on what our caller gave us.
    unsafe {
        let [counter, clean_at] = GENERATION.each_ref().map(|word| &*word.load(Relaxed));
        let real = transmute::<usize, Post>(REAL[KIND][AT].load(Relaxed));
        if counter.load(Relaxed).wrapping_add(1) != clean_at.load(Acquire) {
            return post_after_a_change::<KIND>(a, b, c, d, real);
        }
        real(a, b, c, d)
    }
}

/// It takes no lock, and makes no call but the last.
///
/// # Safety
///
/// As for `real`.
#[cold]
#[inline(never)]
unsafe extern "C" fn post_after_a_change<const KIND: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    real: Post,
) -> usize {
    // Only one kind has a fourth argument, and the loops can use its register.
    let d = if KIND == SET_ONE { d } else { 0 };
    // SAFETY: We pass on what our caller gave us.
    unsafe {
        let needs_care = |watcher: &Watcher| {
            let is_near = |it: &Sge| watcher.summary.may_touch(it.lkey, it.address, it.len as _);
            watcher.is_behind() || any_buffer::<KIND>([b, c, d], is_near)
        };
        if Watcher::get().is_some_and(needs_care) {
            return post_carefully::<KIND>(a, b, c, d, real);
        }
        real(a, b, c, d)
    }
}

/// # Safety
///
/// As for `real`.
#[cold]
#[inline(never)]
unsafe extern "C" fn post_carefully<const KIND: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    real: Post,
) -> usize {
    // SAFETY: We pass on what our caller gave us, and every kind of queue starts with its context.
    unsafe {
        if let Some(watcher) = Watcher::get() {
            watcher.prepare_for_post();
            let context = *(a as *const usize);
            any_buffer::<KIND>([b, c, d], |it| {
                watcher.check_post((context, it.lkey), it.address, it.len as usize);
                false
            });
        }
        real(a, b, c, d)
    }
}

/// Whether `test` holds for one of the buffers that the device will use for a post.
///
/// # Safety
///
/// The words must be the arguments after the queue, of a post of that kind.
#[inline(always)]
unsafe fn any_buffer<const KIND: usize>(
    [b, c, d]: [usize; 3],
    test: impl Fn(&Sge) -> bool,
) -> bool {
    // SAFETY: The driver is about to read the same requests and lists.
    unsafe {
        let in_list = |first: *const Sge, count| (0..count).any(|at| test(&*first.offset(at)));
        let in_request = |request: NonNull<WorkRequest>| {
            // The CPU copies the bytes of an inline send.
            let flags = || request.byte_add(SEND_FLAGS).cast::<u32>().read();
            (KIND != SEND || flags() & SEND_INLINE == 0)
                && in_list(request.as_ref().list, request.as_ref().count as isize)
        };
        let next = |request: &NonNull<WorkRequest>| NonNull::new(request.as_ref().next);
        match KIND {
            SET_ONE => test(&Sge { address: c, len: d as u32, lkey: b as u32 }),
            SET_LIST => in_list(c as _, b as isize),
            _ => successors(NonNull::new(b as _), next).any(in_request),
        }
    }
}

/// Puts a function of ours in `place`, unless one is there.
fn stand_in<const KIND: usize>(place: &AtomicUsize) {
    let ours: [Post; 8] = [
        post::<KIND, 0>,
        post::<KIND, 1>,
        post::<KIND, 2>,
        post::<KIND, 3>,
        post::<KIND, 4>,
        post::<KIND, 5>,
        post::<KIND, 6>,
        post::<KIND, 7>,
    ];
    let real = place.load(Acquire);
    if real == 0 || ours.iter().any(|&ours| ours as usize == real) {
        return;
    }
    let takes = |slot: &AtomicUsize| {
        slot.compare_exchange(0, real, Relaxed, Relaxed).unwrap_or_else(|old| old ^ real) == 0
    };
    if let Some(at) = REAL[KIND].iter().position(takes) {
        place.store(ours[at] as usize, Release);
    }
}

/// Has each post in `context` test `generation`.
pub(super) fn look_into_context(generation: GenerationCheck, context: &Context) {
    let words = generation.words().map(|word| std::ptr::from_ref(word).cast_mut());
    GENERATION.iter().zip(words).for_each(|(to, from)| to.store(from, Release));
    stand_in::<SEND>(&context.post_send);
    stand_in::<RECEIVE>(&context.post_recv);
    stand_in::<RECEIVE>(&context.post_srq_recv);
}

/// Looks at the work that is built with `ibv_wr_set_sge`, too.
pub(super) fn look_into_queue(queue: &QueueEx) {
    stand_in::<SET_ONE>(&queue.set_sge);
    stand_in::<SET_LIST>(&queue.set_sge_list);
}
