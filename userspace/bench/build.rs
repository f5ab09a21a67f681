//! Compiles the glue for the peers, whose interfaces are partly inline C.

fn main() {
    println!("cargo:rerun-if-changed=src/peers.c");
    println!("cargo:rerun-if-changed=src/ucp.c");
    cc::Build::new()
        .files(["src/peers.c", "src/ucp.c"])
        .warnings_into_errors(true)
        .compile("peers");
    for library in ["ucs", "ucm", "fabric"] {
        println!("cargo:rustc-link-lib={library}");
    }
}
