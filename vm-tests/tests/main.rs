//! The tests that need the real module. They are one binary, since the guest starts processes
//! slowly. Those in `integration` only start programs, so they run side by side unless they are
//! `#[serial]`. The rest run one at a time, since they watch or fork the address space that they share.
//!
//! The harness leaves out what `not-offered.txt` lists for a kernel, and runs `soak`,
//! `cluster`, `old_stacks` and `other_mpis` on request.

mod abi {
    mod causes;
    mod certain;
    mod fdinfo;
    mod features;
    mod filter;
    mod ids;
    mod ioctl;
    mod mmap;
    mod open;
    mod proof;
    mod read;
    mod wake;
}
mod cache;
mod cli;
mod cluster;
mod debug_kernel;
mod harm {
    mod blocking;
    mod lifetime;
    mod limits;
    mod neighbours;
    pub mod random;
}
mod integration;
mod monitor;
mod old_stacks;
mod other_mpis;
mod races;
mod selftest;
mod soak;
mod stale {
    mod frames;
    mod matrix;
}
mod stock_kernel;
