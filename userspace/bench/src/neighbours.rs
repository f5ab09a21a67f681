//! What one process's files can add to another's system call, in instructions.

use crate::workload::{cost, median, table};
use vm_tests::{device::*, eventually, memory::*, page_size, process::*, system};

/// Punches a page that another process has mapped and watches.
fn punch(mappings: usize, files: usize, regions: usize) -> f64 {
    let (page, ready) = (Mapping::shared(1), Mapping::new(Kind::Memfd, page_size()));
    let child = fork(|| {
        system::allow_descriptors(2 * files as u64 + 64);
        let room = Mapping::reserve(mappings * page_size(), page_size());
        let (flags, file) = (libc::MAP_SHARED | libc::MAP_FIXED, page.file.as_ref());
        (0..mappings).for_each(|at| _ = load(map(room.page(at), READ_WRITE, flags, file).unwrap()));
        let files = Vec::from_iter((0..files).map(|_| Dev::with_features()));
        for (dev, cookie) in files.iter().flat_map(|dev| (0..regions).map(move |it| (dev, it))) {
            dev.request(request(room.range(), cookie as u64, REGISTER_FLAG_CERTAIN)).unwrap();
        }
        store(ready.start, 1);
        nix::unistd::pause();
    });
    eventually("the regions are there", || load(ready.start) == 1);
    let took = cost(1, || page.punch().unwrap());
    child.kill();
    took
}

pub fn run() {
    let columns = ["mappings", "files", "regions in each", "no device", "with them"];
    table("Punching a page that a neighbour watches (instructions)", &columns);
    for (mappings, files, regions) in
        [(64, 64, 1024), (1, 1024, 1024), (640, 64, 1024), (64, 24, 4), (640, 24, 4)]
    {
        let [alone, watched] = [0, files]
            .map(|files| median(Vec::from([(); 3].map(|()| punch(mappings, files, regions)))));
        println!("| {mappings} | {files} | {regions} | {alone:.0} | {watched:.0} |");
    }
}
