// SPDX-License-Identifier: GPL-2.0

//! The module's in-flight table, against a list that never fills up.

use crate::{
    kmod::in_flight::{InFlight, Slot, Solo},
    span::Span,
};

fn table(slots: usize) -> (InFlight<Vec<Slot>>, Solo) {
    (InFlight::new(vec![Slot::default(); slots]), Solo::new())
}

fn end(table: &mut InFlight<Vec<Slot>>, solo: &Solo, key: usize) {
    if !solo.end(key) {
        table.end(key);
    }
}

fn span(start: usize, end: usize) -> Span {
    Span::new(start, end).unwrap()
}

#[test]
fn spans_are_never_empty_and_never_overflow() {
    assert_eq!((Span::new(4, 4), Span::new(5, 4)), (None, None));
    assert_eq!(span(0, usize::MAX).end(), usize::MAX);
    assert_eq!(span(0, 10).clip(span(5, 20)), span(5, 10));
    assert!(!span(0, 10).overlaps(span(10, 20)));
}

#[test]
fn a_later_invalidation_does_not_extend_the_wait() {
    let (mut table, solo) = table(4);
    table.start(&solo, 1, span(0, 10));
    let ticket = table.ticket_for(&solo, span(5, 6)).unwrap();
    table.start(&solo, 2, span(0, 10));
    assert!(table.blocks(&solo, span(5, 6), ticket));
    end(&mut table, &solo, 1);
    assert!(!table.blocks(&solo, span(5, 6), ticket));
}

/// With room the answer is exact. Without it the table may wait longer, but never less.
#[test]
fn it_waits_whenever_the_model_does() {
    for (seed, slots) in (0..400).zip([0, 1, 3, 16].into_iter().cycle()) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut table, solo) = table(slots);
        let mut running: Vec<(usize, Span)> = Vec::new();
        let mut waits = Vec::new();
        for now in 1..200 {
            let start = rng.usize(..100);
            let range = span(start, start + rng.usize(1..10));
            match rng.u8(..3) {
                0 if running.len() < 16 => {
                    table.start(&solo, now, range);
                    running.push((now, range));
                }
                1 if !running.is_empty() => {
                    end(&mut table, &solo, running.swap_remove(rng.usize(..running.len())).0);
                }
                _ => waits.push((now, range, table.ticket_for(&solo, range))),
            }
            for &(then, range, ticket) in &waits {
                let must = running.iter().any(|&(began, r)| began < then && r.overlaps(range));
                let does = ticket.is_some_and(|ticket| table.blocks(&solo, range, ticket));
                let may_overshoot = slots < 16 && !running.is_empty();
                assert!(does == must || (does && may_overshoot), "seed {seed}");
            }
        }
    }
}
