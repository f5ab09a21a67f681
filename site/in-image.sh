# shellcheck shell=sh
# `ummunotify run apptainer ...` binds this into the image, where Apptainer reads it before it starts the
# program. The transports' caches are already off, so an image that cannot load the preload is safe.

# An image that Apptainer has not built lacks the script after which it would set our variables.
# shellcheck source=/dev/null
if [ ! -f /.singularity.d/env/99-base.sh ] && [ -f /.inject-apptainer-env.sh ]; then . /.inject-apptainer-env.sh; fi

ummunotify_preload=/.ummunotify/libummunotify-preload.so
ummunotify_reason="this image cannot load the preload, so its caches are off: use one with a newer glibc, and libgcc"
# Apptainer's shell gives up on a program that it cannot start, so look for glibc's loader first.
if { [ -x /lib64/ld-linux-x86-64.so.2 ] || [ -x /lib/ld-linux-aarch64.so.1 ]; } && [ -x /.ummunotify/ummunotify ] &&
    LD_PRELOAD=$ummunotify_preload /.ummunotify/ummunotify --version >/dev/null 2>&1; then
    if [ "$UMMUNOTIFY_IMAGE_ACTION" = exec ]; then
        set -- /.ummunotify/ummunotify run --followed -- "$1" "$@"
    else
        ummunotify_others=${LD_PRELOAD:-${UMMUNOTIFY_IMAGE_PRELOADS:-}}
        export LD_PRELOAD="$ummunotify_preload${ummunotify_others:+:$ummunotify_others}"
    fi
elif [ "$UMMUNOTIFY_IMAGE_OTHERWISE" = stop ]; then
    echo "ummunotify: $ummunotify_reason. A fresh cache is required, so the job stops" >&2
    exit 125
elif [ "$UMMUNOTIFY_IMAGE_OTHERWISE" = say ]; then
    echo "ummunotify: safe, but slower: $ummunotify_reason" >&2
fi

# A job that is submitted from here must not inherit our binds.
export APPTAINER_BIND="${UMMUNOTIFY_IMAGE_BINDS:-}" SINGULARITY_BIND="${UMMUNOTIFY_IMAGE_BINDS:-}"
unset UMMUNOTIFY_IMAGE_ACTION UMMUNOTIFY_IMAGE_BINDS UMMUNOTIFY_IMAGE_OTHERWISE UMMUNOTIFY_IMAGE_PRELOADS
