//! What one process's files can add to a system call that holds a file's lock, in instructions.

use crate::workload::{apart, cost, median, table};
use vm_tests::{device::*, eventually, memory::*, page_size, process::*, system};

#[derive(Clone, Copy)]
struct Watches {
    mappings: usize,
    files: usize,
    regions: usize,
}

impl Watches {
    /// Maps `page` again and again, and watches all of that until the process ends.
    fn set_up(self, page: &Mapping) {
        system::allow_descriptors(2 * self.files as u64 + 64);
        let room = Mapping::reserve(self.mappings * page_size(), page_size());
        let (flags, file) = (libc::MAP_SHARED | libc::MAP_FIXED, page.file.as_ref());
        for at in 0..self.mappings {
            load(map(room.page(at), READ_WRITE, flags, file).unwrap());
        }
        let files = Vec::from_iter((0..self.files).map(|_| Dev::with_features()));
        for (dev, cookie) in files.iter().flat_map(|dev| (0..self.regions).map(move |it| (dev, it)))
        {
            dev.request(request(room.range(), cookie as u64, REGISTER_FLAG_CERTAIN)).unwrap();
        }
        std::mem::forget((room, files));
    }

    /// Punches a page that another process watches.
    fn neighbours_punch(self) -> f64 {
        let (page, ready) = (Mapping::shared(1), Mapping::new(Kind::Memfd, page_size()));
        let child = fork(|| {
            self.set_up(&page);
            store(ready.start, 1);
            nix::unistd::pause();
        });
        eventually("the regions are there", || load(ready.start) == 1);
        let took = cost(1, || page.punch().unwrap());
        child.kill();
        took
    }

    fn own_punch(self) -> f64 {
        let [took] = apart(|| {
            let page = Mapping::shared(1);
            self.set_up(&page);
            [cost(1, || page.punch().unwrap())]
        });
        took
    }
}

pub fn run() {
    let columns =
        ["mappings", "files", "regions in each", "no device", "a neighbour's call", "the owner's"];
    table("Punching a page that a process watches (instructions)", &columns);
    for (mappings, files, regions) in [
        (64, 64, 1024),
        (1, 1024, 1024),
        (640, 64, 1024),
        (64, 24, 4),
        (640, 24, 4),
        (500, 16, 1024),
        (6400, 1024, 4),
    ] {
        let watches = Watches { mappings, files, regions };
        let typical = |punch: &dyn Fn() -> f64| median(Vec::from([(); 3].map(|()| punch())));
        let alone = typical(&|| Watches { files: 0, ..watches }.neighbours_punch());
        let [neighbours, own] = [Watches::neighbours_punch, Watches::own_punch]
            .map(|punch| typical(&|| punch(watches)));
        println!("| {mappings} | {files} | {regions} | {alone:.0} | {neighbours:.0} | {own:.0} |");
    }
}
