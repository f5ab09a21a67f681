//! Compiles the glue for the peers, whose interfaces are partly inline C.

fn main() {
    println!("cargo:rerun-if-changed=src");
    println!("cargo:rerun-if-env-changed=UCX_SOURCE");
    let mut build = cc::Build::new();
    build.file("src/peers.c").flag("-Wno-unused-parameter").warnings_into_errors(true);
    match std::env::var("UCX_SOURCE") {
        // These are the settings of UCX's own release builds, which are faster than Debian's.
        Ok(source) => build
            .file("src/ucp-inline.c")
            .flag(format!("-isystem{source}/src"))
            .define("_GNU_SOURCE", None)
            .define("NVALGRIND", None)
            .define("ENABLE_MT", "1")
            .define("UCS_MAX_LOG_LEVEL", "UCS_LOG_LEVEL_DEBUG"),
        Err(_) => build.file("src/ucp-stand-in.c"),
    };
    build.compile("peers");
    for library in ["ucs", "ucm", "fabric"] {
        println!("cargo:rustc-link-lib={library}");
    }
}
