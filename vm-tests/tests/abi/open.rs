use nix::{errno::Errno, unistd};
use std::{
    fs,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
};
use ummunotify::DEVICE_PATH;
use vm_tests::{device::*, memory::*, process::*};

#[test]
fn write_modes_are_refused() {
    for read in [false, true] {
        let error = fs::File::options().read(read).write(true).open(DEVICE_PATH).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EINVAL));
    }
}

#[test]
fn anyone_may_open_it() {
    assert_eq!(fs::metadata(DEVICE_PATH).unwrap().permissions().mode() & 0o777, 0o666);
    in_child(|| {
        become_nobody();
        Dev::open().register(0..1, 1).unwrap();
    });
}

#[test]
fn each_file_has_its_own_regions_and_threads_share_one() {
    let (memory, first, second) = (Mapping::pages(2), Dev::open(), Dev::open());
    std::thread::scope(|scope| scope.spawn(|| first.register(memory.page(0), 1)).join())
        .unwrap()
        .unwrap();
    second.register(memory.page(1), 1).unwrap();
    discard(memory.page(0));
    assert_eq!((first.counter(), second.counter()), (1, 0));
    assert_eq!((first.cookies(), second.cookies()), (vec![1], vec![]));
}

#[test]
fn a_forked_child_gets_ebadf_and_changes_nothing() {
    let (memory, dev) = (Mapping::shared(2), Dev::open());
    dev.register(memory.page(0), 1).unwrap();
    dev.register(memory.page(1), 2).unwrap();
    discard(memory.page(0));
    in_child(|| {
        assert_eq!(dev.exchange(0), Err(Errno::EBADF));
        assert_eq!(dev.register(memory.page(0), 3), Err(Errno::EBADF));
        assert_eq!(dev.unregister(1), Err(Errno::EBADF));
        assert_eq!(dev.read(4), Err(Errno::EBADF));
        let page = Counter::map(&dev.file, 8, libc::PROT_READ, libc::MAP_SHARED, 0);
        assert_eq!(page, Err(Errno::EBADF));
        discard(memory.page(1));
        assert_eq!(dev.counter(), 1);
    });
    assert_eq!((dev.info("regions"), dev.info("refused")), (2, 0));
    assert_eq!(dev.cookies(), [1]);
}

#[test]
fn the_opener_gets_ebadf_after_exec() {
    in_child(|| {
        let dev = Dev::open();
        dev.register(0..usize::MAX, 1).unwrap();
        let inherited = unistd::dup(&dev.file).unwrap();
        let fd = std::ffi::CString::new(inherited.as_raw_fd().to_string()).unwrap();
        let Err(errno) = unistd::execvp(c"client64", &[c"client64", &fd]);
        panic!("{errno}");
    });
}

/// The opener passes its descriptor to another process, and exits.
#[test]
fn a_passed_descriptor_gets_ebadf() {
    use nix::sys::socket::{recvmsg, sendmsg, ControlMessage, ControlMessageOwned, MsgFlags};
    use std::{io::IoSlice, io::IoSliceMut, os::fd::FromRawFd};
    let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let opener = fork(|| {
        let dev = Dev::open();
        dev.register(0..usize::MAX, 1).unwrap();
        let (byte, rights) = ([IoSlice::new(&[0])], [dev.file.as_raw_fd()]);
        let rights = [ControlMessage::ScmRights(&rights)];
        sendmsg::<()>(theirs.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None).unwrap();
        unistd::pause();
    });
    let (mut byte, mut room) = ([0], nix::cmsg_space!(i32));
    let mut bytes = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(ours.as_raw_fd(), &mut bytes, Some(&mut room), MsgFlags::empty());
    let Some(ControlMessageOwned::ScmRights(fds)) = message.unwrap().cmsgs().unwrap().next() else {
        panic!("no descriptor came");
    };
    // SAFETY: The descriptor is new, and so ours.
    let file = unsafe { fs::File::from_raw_fd(fds[0]) };
    let dev = Dev { file, ..Dev::open() };
    assert_eq!(dev.unregister(1), Err(Errno::EBADF));
    opener.kill();
    assert_eq!((dev.unregister(1), dev.read(1)), (Err(Errno::EBADF), Err(Errno::EBADF)));
    assert_eq!(dev.info("regions"), 1);
}

#[test]
fn a_c_client_works() {
    assert_eq!(sh("client64"), "ok 64\n");
}

#[test]
fn a_32_bit_client_works() {
    assert_eq!(sh("client32"), "ok 32\n");
}
