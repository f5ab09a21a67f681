//! The stacks that we know. A new one needs only an entry here.

use crate::{Stack, Switch};

/// Where two stacks may have pinned through one library, the earlier is taken to have.
pub static STACKS: [&Stack; 5] = [&UCX, &LIBFABRIC, &OPEN_MPI, &MVAPICH2, &PSM3];

fn is_one_of(value: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(value))
}

fn is_zero(value: &str) -> bool {
    value.parse() == Ok(0)
}

fn is_no(value: &str) -> bool {
    is_one_of(value, &["0", "no", "off", "false"])
}

const fn ucx(switch: Switch) -> Switch {
    Switch { takes_a_prefix: true, ..switch }
}

fn is_no_to_ucx(value: &str) -> bool {
    is_one_of(value, &["0", "n", "no", "off"])
}

/// UCX.
pub static UCX: Stack = Stack {
    name: "UCX",
    library: Some("libucs"),
    signature: "ucp_rcache",
    helpers: &["libuct", "libucp"],
    entry_points: &[c"ucs_rcache_create"],
    releases: None,
    refusals: &[
        ("UCX_RCACHE_ENABLE", is_no_to_ucx),
        // Without its memory hooks, UCX creates no cache.
        ("UCX_MEM_EVENTS", is_no_to_ucx),
        ("UCX_MEM_MMAP_HOOK_MODE", |mode| is_one_of(mode, &["none"])),
    ],
    limits: [Some("UCX_RCACHE_MAX_SIZE"), Some("UCX_RCACHE_MAX_REGIONS")],
    cost: Some("its large messages are sent eagerly, and copied"),
    switches: &[
        ucx(Switch::always("UCX_RCACHE_ENABLE", c"nO", is_no_to_ucx)),
        // Up to 1.15, its transports have caches of their own.
        ucx(Switch::always("UCX_IB_REG_METHODS", c"direct,direct", |methods| {
            methods.split(',').all(|method| is_one_of(method, &["direct", "odp"]))
        })),
        ucx(Switch::always("UCX_KNEM_RCACHE", c"nO", is_no_to_ucx)),
        // With no cache, 1.16 to 1.21 crash if a peer dies during a rendezvous, of any scheme.
        ucx(Switch::always("UCX_RNDV_THRESH", c"inF", |bytes| is_one_of(bytes, &["inf"]))),
        // Later releases would warn of the variables that they lack.
        Switch::always("UCX_WARN_UNUSED_ENV_VARS", c"nO", is_no_to_ucx),
    ],
};

/// libfabric.
pub static LIBFABRIC: Stack = Stack {
    name: "libfabric",
    library: Some("libfabric"),
    signature: "mr_cache_max_count",
    helpers: &[],
    entry_points: &[],
    // Importing a monitor is part of the stable interface. But before 1.20, a provider that tries
    // `ofi_mr_cache_find` first, as cxi does, hits without asking the monitor.
    releases: Some(&[(1, 20)..=(2, u32::MAX)]),
    refusals: &[
        ("FI_MR_CACHE_MAX_COUNT", is_zero),
        ("FI_MR_CACHE_MONITOR", |monitor| is_one_of(monitor, &["disabled"])),
    ],
    limits: [Some("FI_MR_CACHE_MAX_SIZE"), Some("FI_MR_CACHE_MAX_COUNT")],
    cost: Some("the efa provider copies what the program has not registered"),
    switches: &[
        // The cache stays alive, and is emptied before each search. A count of 0 would fail shm's
        // domain on a node with a GPU.
        Switch::always("FI_MR_CACHE_MAX_SIZE", c"01", |bytes| bytes.parse() == Ok(1)),
        // cxi looks an address up without emptying the cache first. This leaves the GPUs' monitors on.
        Switch {
            device: Some("/dev/cxi0"),
            ..Switch::if_set("FI_MR_CACHE_MONITOR", c"disabled", |_| true)
        },
        // efa and opx have limits of their own.
        Switch::always("FI_EFA_MR_CACHE_ENABLE", c"nO", is_no),
        Switch::always("FI_OPX_TID_DISABLE", c"yeS", |on| {
            is_one_of(on, &["1", "yes", "on", "true"])
        }),
        Switch::if_set("FI_OPX_EXPECTED_RECEIVE_ENABLE", c"nO", is_no),
        // With this, `libfabric.conf` would win over all of those.
        Switch::always("FI_PREFER_SYSCONFIG", c"nO", is_no),
    ],
};

fn is_no_to_open_mpi(value: &str) -> bool {
    is_zero(value) || ["false", "no", "disabled"].contains(&value)
}

/// A parameter that we override only if a variable or a file sets it.
const fn if_set_anywhere(name: &'static str) -> Switch {
    let files = &["~/.openmpi/mca-params.conf", "/etc/openmpi/openmpi-mca-params.conf"];
    Switch { files, ..Switch::if_set(name, c"00", is_no_to_open_mpi) }
}

/// Open MPI's own cache, `rcache/grdma`.
pub static OPEN_MPI: Stack = Stack {
    name: "Open MPI",
    library: Some("libopen-pal"),
    signature: "leave-pinned-and-pipeline",
    helpers: &["libuct", "mca_btl_", "libmca_common_"],
    entry_points: &[],
    // We use the layouts of `opal/mca/rcache/rcache.h`.
    releases: Some(&[(4, 0)..=(4, 1), (5, 0)..=(5, 0), (6, 0)..=(6, 0)]),
    refusals: &[("OMPI_MCA_mpi_leave_pinned", is_no_to_open_mpi)],
    limits: [None; 2],
    cost: None,
    switches: &[
        Switch::always("OMPI_MCA_mpi_leave_pinned", c"00", is_no_to_open_mpi),
        Switch::always("OMPI_MCA_mpi_leave_pinned_pipeline", c"00", is_no_to_open_mpi),
        // These synonyms win over the usual names. Most are deprecated, so setting one gives a warning.
        if_set_anywhere("OMPI_MCA_ompi_mpi_leave_pinned"),
        if_set_anywhere("OMPI_MCA_ompi_mpi_leave_pinned_pipeline"),
        if_set_anywhere("OMPI_MCA_opal_leave_pinned"),
        if_set_anywhere("OMPI_MCA_opal_leave_pinned_pipeline"),
        // With no cache, the openib transport of 4.x would turn itself off if it wanted GPUDirect.
        if_set_anywhere("OMPI_MCA_btl_openib_want_cuda_gdr"),
    ],
};

static MVAPICH2: Stack = Stack {
    name: "MVAPICH2",
    library: None,
    signature: "MVAPICH",
    helpers: &[],
    entry_points: &[],
    releases: Some(&[]),
    refusals: &[("MV2_USE_LAZY_MEM_UNREGISTER", is_zero)],
    limits: [None, Some("MV2_NDREG_ENTRIES")],
    cost: None,
    switches: &[Switch::always("MV2_USE_LAZY_MEM_UNREGISTER", c"00", is_zero)],
};

static PSM3: Stack = Stack {
    name: "psm3",
    library: None,
    signature: "PSM3_DEVICES",
    helpers: &[],
    entry_points: &[],
    releases: Some(&[]),
    refusals: &[],
    limits: [None; 2],
    cost: None,
    // Only modes 2 and 3 cache in user space, and neither is a default.
    switches: &[Switch {
        files: &["/etc/psm3.conf"],
        ..Switch::if_set("PSM3_MR_CACHE_MODE", c"00", |mode| !mode.contains(['2', '3']))
    }],
};
