//! Finds the stacks whose calls the loader has bound past us, as it does under `RTLD_DEEPBIND`.
//!
//! An MPI library links against every transport that it might use, so one that has never asked for
//! its switches proves nothing. What does is a reference to `getenv` that does not lead to us.

use crate::{
    host::{dynamic::bindings, Object},
    instances::{Instance, Mode},
    switches,
};
use ummunotify_report::verdict;
use ummunotify_stacks::{Stack, LIBFABRIC, STACKS};

const WHY: &str = "its calls are bound past us, as under RTLD_DEEPBIND";

/// Each copy of a stack's library that reads its switches elsewhere, and where it does.
fn libraries() -> Vec<(&'static Stack, Object, Object)> {
    let stack_of = |object: &Object| {
        STACKS.into_iter().find(|stack| stack.library.is_some_and(|it| object.is_called(it)))
    };
    let references = bindings(&[c"getenv"], |object| stack_of(object).is_some()).into_iter();
    let resolved = references.filter(|it| !it.importer.span.contains(&it.target));
    let elsewhere = resolved.filter_map(|reference| {
        let target = Object::holding(reference.target).filter(|target| !target.is_ours())?;
        Some((stack_of(&reference.importer)?, reference.importer, target))
    });
    elsewhere.filter(|(stack, library, _)| Instance::of(stack, library).is_none()).collect()
}

fn instance(stack: &'static Stack, library: &Object) -> Instance {
    let why = stack.cost.map_or(WHY.into(), |cost| format!("{WHY}, and so {cost}"));
    let mode = match Mode::decide(switches::declined_by(stack), Some(&why)) {
        _ if !switches::are_off(stack) => Mode::LeftOn(format!("{WHY}, and its cache is not off")),
        mode if *stack == LIBFABRIC => mode.emptied(),
        mode => mode,
    };
    Instance::new(stack, library, &format!("{stack} ({})", library.path().display()), mode)
}

/// Adds their instances, for the sake of a pin that has come to us all the same.
pub(crate) fn add_instances() {
    libraries().iter().for_each(|(stack, library, _)| _ = instance(stack, library).add());
}

/// Tells the verdict of those that we have seen nothing of.
pub(crate) fn report() {
    let objects = Object::all();
    let is_loaded = |stack: &&Stack| {
        stack.library.is_some_and(|name| objects.iter().any(|object| object.is_called(name)))
    };
    for stack in STACKS.into_iter().filter(is_loaded).filter(|stack| !stack.entry_points.is_empty())
    {
        let is_its_own = |object: &Object| stack.helpers.iter().any(|it| object.is_called(it));
        for reference in bindings(stack.entry_points, |object| !is_its_own(object)) {
            let target = Object::holding(reference.target);
            if target.zip(stack.library).is_some_and(|(target, name)| target.is_called(name)) {
                let name = format!("the {stack} cache of {}", reference.importer.path().display());
                verdict::unknown(&name, &format!("{WHY}, and no switch turns it off"));
            }
        }
    }
    // Behind a tool's `getenv`, we would have seen the pins of a stack that was used.
    for (stack, library, _) in libraries().iter().filter(|it| it.2.is_called("libc.so")) {
        instance(stack, library).announce();
    }
}
