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
    rc::Rc,
};
use ummunotify_report::{Frame, PythonFrame, PythonStack};
use ummunotify_stacks::STACKS;

/// Those that are not in Python's own library or an installed package, innermost first.
pub(super) fn users_python_frames(
    stack: Option<&PythonStack>,
) -> impl Iterator<Item = &PythonFrame> {
    let frames = stack.and_then(|it| it.0.get()).into_iter().flatten();
    frames.filter(|(_, file, _)| {
        !["/lib/python", "/lib64/python", "<frozen "].iter().any(|it| file.contains(it))
    })
}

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

impl Place {
    pub(super) fn object_name(&self) -> &str {
        self.object.rsplit('/').next().unwrap_or_default()
    }

    pub(super) fn is_in_a_transport(&self) -> bool {
        let stacks = STACKS.iter().flat_map(|stack| stack.helpers.iter().chain(&stack.library));
        let mut names = stacks.chain(&["libmpi", "mca_", "libibverbs", "librxm", "libverbs"]);
        names.any(|name| self.object_name().starts_with(name))
    }

    /// Whether it is in the user's code, and not in a transport, a language's runtime or a system's header.
    pub(super) fn is_the_users(&self) -> bool {
        const RUNTIMES: [&str; 12] = [
            "ld-",
            "libc.",
            "libc-",
            "libpthread",
            "libstdc++",
            "libc++",
            "libgfortran",
            "libgomp",
            "libomp",
            "libcaf",
            "libjemalloc",
            "libtcmalloc",
        ];
        let is_a_systems = |path: &str| {
            ["/usr/include/", "/usr/lib", "/lib/", "/lib64/", "/rustc/"]
                .iter()
                .any(|it| path.starts_with(it))
        };
        !(self.is_in_a_transport()
            || RUNTIMES.iter().any(|name| self.object_name().starts_with(name))
            || is_a_systems(&self.object)
            || self.file.as_deref().is_some_and(is_a_systems)
            || self.function.as_deref() == Some("_start"))
    }
}

pub(super) struct Symbols<'a> {
    symbolizer: Symbolizer,
    known: HashMap<(&'a Frame, Option<&'a String>), Vec<Rc<Place>>>,
}

impl<'a> Symbols<'a> {
    pub(super) fn new() -> Self {
        Self { symbolizer: Symbolizer::new(), known: HashMap::new() }
    }

    pub(super) fn resolve(
        &mut self,
        frames: &'a [Frame],
        build_ids: &'a BTreeMap<String, String>,
    ) -> Vec<Rc<Place>> {
        let places = |frame: &'a Frame| {
            let build_id = build_ids.get(&*frame.0);
            let new =
                || look_up(&self.symbolizer, frame, build_id).into_iter().map(Rc::new).collect();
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
    let object = &**object;
    let bare = Place { object: object.into(), offset: *offset, ..Place::default() };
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
