//! For each stack whose cache we can watch: its interposers, and how to tell its cache. Any other is
//! [`replaced`].

mod fabric;
mod ompi;
mod registry;
pub(crate) mod replaced;
mod ucx;

use crate::switches::{Question, Value};
use ummunotify_stacks::{LIBFABRIC, OPEN_MPI, UCX};

/// Answers a stack, in its own library or inside any other file.
pub(crate) fn answer(question: &Question) -> Value {
    match question.stack {
        stack if *stack == LIBFABRIC => fabric::answer(question),
        stack if *stack == UCX && question.is_from_the_library() => ucx::answer(question),
        stack if *stack == OPEN_MPI && question.is_from_the_library() => ompi::answer(question),
        _ => question.answer(question.add_the_asker(question.mode_without_an_adapter())),
    }
}
