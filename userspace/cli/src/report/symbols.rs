//! Finds the functions, files and lines of a stack trace, in the files that the job ran.

use blazesym::{
    helper::read_elf_build_id,
    symbolize::{
        source::{Elf, Source},
        CodeInfo, Input, Symbolizer,
    },
};
use serde::Serialize;
use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};
use ummunotify_stacks::report::Frame;

/// One call in a stack trace. A function that was inlined has one of its own.
#[derive(Clone, Default, Serialize)]
pub(super) struct Place {
    pub(super) function: Option<String>,
    pub(super) file: Option<String>,
    pub(super) line: Option<u32>,
    pub(super) object: String,
    pub(super) offset: u64,
    /// Why the object was not looked into.
    pub(super) note: Option<&'static str>,
}

pub(super) struct Symbols<'a> {
    symbolizer: Symbolizer,
    known: HashMap<(&'a Frame, Option<&'a String>), Vec<Place>>,
}

impl<'a> Symbols<'a> {
    pub(super) fn new() -> Self {
        Self { symbolizer: Symbolizer::new(), known: HashMap::new() }
    }

    pub(super) fn resolve(
        &mut self,
        frames: &'a [Frame],
        build_ids: &'a BTreeMap<String, String>,
    ) -> Vec<Place> {
        let places = |frame: &'a Frame| {
            let build_id = build_ids.get(&frame.0);
            let new = || look_up(&self.symbolizer, frame, build_id);
            self.known.entry((frame, build_id)).or_insert_with(new).clone()
        };
        frames.iter().flat_map(places).collect()
    }
}

/// The innermost call comes first.
fn look_up(
    symbolizer: &Symbolizer,
    (object, offset): &Frame,
    build_id: Option<&String>,
) -> Vec<Place> {
    let bare = Place { object: object.clone(), offset: *offset, ..Place::default() };
    if !Path::new(object).is_file() {
        return vec![Place { note: Some("not found here"), ..bare }];
    } else if read_elf_build_id(object).ok().flatten().map(hex::encode).as_ref() != build_id {
        return vec![Place { note: Some("rebuilt since"), ..bare }];
    }
    // A return address can already belong to the next line.
    let (source, call) =
        (Source::Elf(Elf::new(object)), Input::VirtOffset(offset.saturating_sub(1)));
    let Some(symbol) = symbolizer.symbolize_single(&source, call).ok().and_then(|it| it.into_sym())
    else {
        return vec![bare];
    };
    let place = |function: &str, code: Option<&CodeInfo<'_>>| Place {
        function: Some(function.into()),
        file: code.map(|code| code.to_path().to_string_lossy().into()),
        line: code.and_then(|code| code.line),
        ..bare.clone()
    };
    let inlined = symbol.inlined.iter().rev().map(|it| place(&it.name, it.code_info.as_ref()));
    inlined.chain([place(&symbol.name, symbol.code_info.as_deref())]).collect()
}
