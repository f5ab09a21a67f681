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
    mark: "ucp_rcache",
    helpers: &["libuct", "libucp"],
    doors: &[c"ucs_rcache_create"],
    // We use the layouts of `ucs/memory/rcache.h`, which any release may change.
    releases: &[(1, 12)..=(1, 23)],
    switches: &[
        ucx(Switch::always("UCX_RCACHE_ENABLE", c"nO", is_no_to_ucx)),
        // Up to 1.15, its transports have caches of their own.
        ucx(Switch::always("UCX_IB_REG_METHODS", c"direct,direct", |methods| {
            methods.split(',').all(|method| is_one_of(method, &["direct", "odp"]))
        })),
        ucx(Switch::always("UCX_KNEM_RCACHE", c"nO", is_no_to_ucx)),
        // Later releases would warn of those two.
        Switch::always("UCX_WARN_UNUSED_ENV_VARS", c"nO", is_no_to_ucx),
    ],
};

/// Whether this value of `FI_MR_CACHE_MONITOR` asks for no cache.
pub fn libfabric_monitor_is_off(value: &[u8]) -> bool {
    value.trim_ascii().eq_ignore_ascii_case(b"disabled")
}

/// libfabric.
pub static LIBFABRIC: Stack = Stack {
    name: "libfabric",
    library: Some("libfabric"),
    mark: "mr_cache_max_count",
    helpers: &[],
    doors: &[],
    // Importing a monitor is part of the stable interface. But before 1.20, a provider that tries
    // `ofi_mr_cache_find` first, as cxi does, hits without asking the monitor.
    releases: &[(1, 20)..=(2, u32::MAX)],
    switches: &[
        Switch::always("FI_MR_CACHE_MAX_COUNT", c"00", is_zero),
        // Not even "disabled" is off, since Open MPI imports a monitor over it. And with no cache,
        // cxi fails its domain if any is named.
        Switch::if_set("FI_MR_CACHE_MONITOR", None, |_| false),
        // efa and opx overwrite a count of 0.
        Switch::always("FI_EFA_MR_CACHE_ENABLE", c"nO", is_no),
        Switch::always("FI_OPX_TID_DISABLE", c"yeS", |on| {
            is_one_of(on, &["1", "yes", "on", "true"])
        }),
        Switch::if_set("FI_OPX_EXPECTED_RECEIVE_ENABLE", Some(c"nO"), is_no),
        // With this, `libfabric.conf` would win over all of those.
        Switch::always("FI_PREFER_SYSCONFIG", c"nO", is_no),
    ],
};

fn is_no_to_open_mpi(value: &str) -> bool {
    is_zero(value) || ["false", "no", "disabled"].contains(&value)
}

/// Another name for a parameter, which wins over the usual one. Most are deprecated, so Open MPI
/// would warn if we set one that nobody else has.
const fn synonym(name: &'static str) -> Switch {
    let files = &["~/.openmpi/mca-params.conf", "/etc/openmpi/openmpi-mca-params.conf"];
    Switch { files, ..Switch::if_set(name, Some(c"00"), is_no_to_open_mpi) }
}

/// Open MPI's own cache, `rcache/grdma`.
pub static OPEN_MPI: Stack = Stack {
    name: "Open MPI",
    library: Some("libopen-pal"),
    mark: "leave-pinned-and-pipeline",
    helpers: &["libuct", "mca_btl_", "libmca_common_"],
    doors: &[],
    // We use the layouts of `opal/mca/rcache/rcache.h`.
    releases: &[(4, 0)..=(4, 1), (5, 0)..=(5, 0), (6, 0)..=(6, 0)],
    switches: &[
        Switch::always("OMPI_MCA_mpi_leave_pinned", c"00", is_no_to_open_mpi),
        Switch::always("OMPI_MCA_mpi_leave_pinned_pipeline", c"00", is_no_to_open_mpi),
        synonym("OMPI_MCA_ompi_mpi_leave_pinned"),
        synonym("OMPI_MCA_ompi_mpi_leave_pinned_pipeline"),
        synonym("OMPI_MCA_opal_leave_pinned"),
        synonym("OMPI_MCA_opal_leave_pinned_pipeline"),
    ],
};

static MVAPICH2: Stack = Stack {
    name: "MVAPICH2",
    library: None,
    mark: "MVAPICH",
    helpers: &[],
    doors: &[],
    releases: &[],
    switches: &[Switch::always("MV2_USE_LAZY_MEM_UNREGISTER", c"00", is_zero)],
};

static PSM3: Stack = Stack {
    name: "psm3",
    library: None,
    mark: "PSM3_DEVICES",
    helpers: &[],
    doors: &[],
    releases: &[],
    // Only modes 2 and 3 cache in user space, and neither is a default.
    switches: &[Switch {
        files: &["/etc/psm3.conf"],
        ..Switch::if_set("PSM3_MR_CACHE_MODE", Some(c"00"), |mode| !mode.contains(['2', '3']))
    }],
};
