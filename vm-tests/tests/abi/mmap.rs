use libc::{MAP_PRIVATE, MAP_SHARED, PROT_READ};
use nix::errno::Errno;
use std::os::unix::fs::FileExt;
use vm_tests::{device::*, memory::*, page_size};

#[test]
fn only_one_shared_page_at_offset_0_maps() {
    let dev = Dev::open();
    let map = |len, flags, offset| Counter::map(&dev.file, len, PROT_READ, flags, offset).map(drop);
    assert_eq!(map(page_size(), MAP_SHARED, 0), Ok(()));
    assert_eq!(map(page_size() + 1, MAP_SHARED, 0), Err(Errno::EINVAL));
    assert_eq!(map(8, MAP_SHARED, page_size() as i64), Err(Errno::EINVAL));
    assert_eq!(map(8, MAP_PRIVATE, 0), Err(Errno::EINVAL));
}

#[test]
fn it_never_becomes_writable_or_larger() {
    let dev = Dev::open();
    let page = dev.page.0..dev.page.0 + page_size();
    assert_eq!(Counter::map(&dev.file, 8, READ_WRITE, MAP_SHARED, 0), Err(Errno::EACCES));
    assert_eq!(protect(page.clone(), READ_WRITE), Err(Errno::EACCES));
    let as_debugger = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
    assert!(as_debugger.write_at(&[1], page.start as u64).is_err());
    assert!(remap(page, Mapping::pages(2).range(), 0).is_err());
    assert_eq!(dev.counter(), 0);
}

#[test]
fn it_survives_dontneed_and_close() {
    let (memory, dev) = (Mapping::pages(1), Dev::open());
    dev.register(memory.range(), 1).unwrap();
    discard(memory.range());
    let Dev { file, page } = dev;
    assert_eq!(page.get(), 1);
    drop(file);
    discard(page.0..page.0 + page_size());
    assert_eq!(page.get(), 1);
}

#[test]
fn the_counter_grows_once_per_quiet_region_and_the_rest_is_zero() {
    let (memory, dev) = (Mapping::pages(1), Dev::open());
    (0..3).for_each(|cookie| dev.register(memory.range(), cookie).unwrap());
    assert_eq!(dev.counter(), 0);
    discard(memory.range());
    discard(memory.range());
    assert_eq!(dev.counter(), 3);
    dev.read(1).unwrap();
    discard(memory.range());
    assert_eq!(dev.counter(), 4);
    assert!((8..page_size()).step_by(8).all(|offset| load(dev.page.0 + offset) == 0));
}
