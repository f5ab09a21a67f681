//! Sets the soname, and keeps the library loaded.

fn main() {
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libummunotify.so.0");
    // Each load that starts a thread takes a thread key, and unloading would not give it back.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
