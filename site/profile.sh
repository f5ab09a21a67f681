# shellcheck shell=sh
# Open MPI 1.5 to 1.10 may have been built to use /dev/ummunotify by itself, and then aborts on ordinary code.
export OMPI_MCA_memory_linux_ummunotify_enable="${OMPI_MCA_memory_linux_ummunotify_enable-0}"
