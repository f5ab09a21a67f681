use vm_tests::{device::*, memory::*};

#[test]
fn it_counts_regions_invalidations_and_refusals() {
    let (memory, dev) = (Mapping::pages(4), Dev::with_reasons());
    (0..3).for_each(|page| dev.register(memory.page(page), page as u64).unwrap());
    (0..4).for_each(|_| discard(memory.page(0)));
    (0..5).for_each(|_| replace(memory.page(1)));
    let before = dev.info("hits-filtered");
    protect(memory.page(2), libc::PROT_READ).unwrap();
    let after = dev.info("hits-filtered");
    (0..6).for_each(|_| assert!(dev.register(0..1, 0).is_err()));
    // An unwatched page counts for nothing.
    protect(memory.page(3), libc::PROT_READ).unwrap();
    discard(memory.page(3));
    dev.read(1).unwrap();
    let filtered = u64::from(vm_tests::is_offered("silent-protection"));
    assert_eq!(u64::from(after > before), filtered);
    let expected = [
        ("regions", 3),
        ("max-regions", 4_194_304),
        ("pending", 2 - filtered),
        ("counter", 3 - filtered),
        ("features", 1),
        ("hits-unmapped", 5),
        ("hits-replaced", 5 - filtered),
        ("refused", 6),
    ];
    assert_eq!(expected.map(|(key, _)| (key, dev.info(key))), expected);
}
