//! Sets the soname.

fn main() {
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libummunotify.so.0");
}
