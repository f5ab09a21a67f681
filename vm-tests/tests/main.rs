//! The tests that need the real module. They are one binary, since the guest starts processes
//! slowly, and they run one at a time, since they share an address space.
//!
//! The harness runs `debug_kernel` and `stock_kernel` only on that kernel, and `soak` on request.

mod abi {
    mod fdinfo;
    mod filter;
    mod ioctl;
    mod mmap;
    mod open;
    mod read;
    mod wake;
}
mod cache;
mod cli;
mod debug_kernel;
mod harm {
    mod blocking;
    mod lifetime;
    pub mod random;
}
mod integration;
mod monitor;
mod races;
mod soak;
mod stale {
    mod frames;
    mod matrix;
}
mod stock_kernel;
