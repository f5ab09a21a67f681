//! Sets the soname, and forbids unloading: libfabric keeps pointers into the library.

fn main() {
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libummunotify-fabric.so.0,-z,nodelete");
}
