//! For each stack whose cache we can watch: its layouts, its interposers, and how to tell its cache.

mod fabric;
mod ompi;
mod registry;
mod ucx;

use crate::switches::{Question, Value};
use ummunotify_stacks::{LIBFABRIC, OPEN_MPI, UCX};

/// Answers a stack's own library.
pub(crate) fn answer(question: &Question) -> Value {
    match question.stack {
        stack if *stack == UCX => ucx::answer(question),
        stack if *stack == OPEN_MPI => ompi::answer(question),
        stack if *stack == LIBFABRIC => fabric::answer(question),
        _ => question.answer_without_an_adapter(),
    }
}
