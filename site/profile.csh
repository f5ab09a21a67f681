# Open MPI 1.5 to 1.10 may have been built to use /dev/ummunotify by itself, and then aborts on ordinary code.
if (! $?OMPI_MCA_memory_linux_ummunotify_enable) setenv OMPI_MCA_memory_linux_ummunotify_enable 0
