//! All that a hit touches. It takes no lock, and writes only to the entry that it finds.

mod directory;
pub(super) mod entry;
pub(super) mod page_map;
pub(super) mod reader;
