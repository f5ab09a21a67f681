# The C programs of the VM tests. The harness passes STAGE, where it has installed the libraries,
# and whose bin/ is on the guest's PATH.

CFLAGS := -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -I../../uapi/include
BIN := $(STAGE)/bin
LIBRARY := $(STAGE)/lib/libummunotify.a
STATIC_FABRIC := -l:libfabric.a -l:libpsm2.so.2 -l:librdmacm.so.1 -libverbs -lefa -latomic
package = $(shell PKG_CONFIG_PATH=$(STAGE)/lib/pkgconfig pkg-config --cflags --libs $1)

# Those that need only libc, and so run in the arm64 guest too.
BARE := $(addprefix $(BIN)/,client64 release release-static)
PROGRAMS := $(addprefix $(BIN)/,client32 capi capi-c++ capi-static capi-asan capi-kinds reload fabric fabric-linked \
	fabric-open fabric-static coarrays hunt mpi mpi-mpich pinner pins pins-static plugins rcache start handwritten ucp ucx-example elder \
	confined gpu gpu-hip mpi-lsan ordinary shim pins-asan pins-tsan) $(STAGE)/lib/confined.so \
	$(patsubst %,$(STAGE)/lib/%.so,fabric mpi mpi-mpich pins rcache ucp libold-module libonce libpatches libshort libslow-locks libtool libwindow) \
	$(STAGE)/providers/libmock-fi.so
OLD := $(BIN)/old-fabric $(BIN)/old-ucp
OTHERS := $(addprefix $(BIN)/other-,intel mpich openmpi conda)
CUDA := $(STAGE)/cuda/libcuda.so.1

.PHONY: all bare old others
all: $(BARE) $(PROGRAMS) $(STAGE)/twin $(STAGE)/future $(STAGE)/inlined
bare: $(BARE)
old: $(OLD)
others: $(OTHERS) $(BIN)/gpu-ucp $(STAGE)/inlined-conda

$(BARE) $(PROGRAMS) $(OLD) $(OTHERS): check.h buffer.h loopback.h ../../uapi/include/linux/ummunotify.h
$(BIN)/capi-static: $(LIBRARY)
$(filter $(BIN)/capi% $(BIN)/reload,$(PROGRAMS)): $(STAGE)/include/ummunotify.h

$(BIN)/client64: client.c
	$(CC) $(CFLAGS) -o $@ client.c

$(BIN)/client32: client.c
	$(CC) $(CFLAGS) -m32 -o $@ client.c

$(BIN)/release: release.c
	$(CC) $(CFLAGS) -o $@ release.c

$(BIN)/release-static: release.c
	$(CC) $(CFLAGS) -DSTATIC -static -o $@ release.c

$(BIN)/capi: capi.c
	$(CC) $(CFLAGS) -std=c99 -pedantic -o $@ capi.c $(call package,ummunotify)

$(BIN)/capi-c++: capi.c
	$(CXX) $(CFLAGS) -std=c++11 -pedantic -o $@ -x c++ capi.c $(call package,ummunotify)

$(BIN)/capi-static: capi.c
	$(CC) $(CFLAGS) -o $@ capi.c $(subst -lummunotify,$(LIBRARY),$(call package,--static ummunotify))

$(BIN)/capi-asan: capi.c
	$(CC) $(CFLAGS) -g -fsanitize=address,undefined -fno-sanitize-recover=all -o $@ capi.c \
		$(call package,ummunotify)

$(BIN)/capi-kinds: capi-kinds.c
	$(CC) $(CFLAGS) -o $@ capi-kinds.c $(call package,ummunotify) -libverbs

$(BIN)/reload: reload.c
	$(CC) $(CFLAGS) -I$(STAGE)/include -o $@ reload.c

$(BIN)/fabric: fabric.c
	$(CC) $(CFLAGS) -o $@ fabric.c -lfabric

# libfabric comes first, so that nothing is interposed, and only the explicit call acts.
$(BIN)/fabric-linked: fabric.c
	$(CC) $(CFLAGS) -DLINKED -o $@ fabric.c -lfabric $(call package,ummunotify-fabric)

$(BIN)/fabric-open: fabric-open.c
	$(CC) $(CFLAGS) -o $@ fabric-open.c -lfabric

$(BIN)/fabric-static: fabric.c
	$(CC) $(CFLAGS) -o $@ fabric.c $(STATIC_FABRIC)

# It is linked in, since some of the tests lose every preload.
ONCE := once.c -Wl,--export-dynamic-symbol=ibv_get_async_event

$(BIN)/mpi: mpi.c once.c
	mpicc.openmpi $(CFLAGS) -o $@ mpi.c $(ONCE)

$(BIN)/mpi-lsan: mpi.c once.c
	mpicc.openmpi $(CFLAGS) -fsanitize=leak -o $@ mpi.c $(ONCE)

$(BIN)/hunt: hunt.c once.c
	mpicc.openmpi $(CFLAGS) -O0 -g -o $@ hunt.c $(ONCE)

$(BIN)/handwritten: handwritten.c
	$(CC) $(CFLAGS) -o $@ handwritten.c -libverbs

$(BIN)/pins: pins.c
	$(CC) $(CFLAGS) -o $@ pins.c $(call package,ummunotify) -libverbs

$(BIN)/pins-static: pins.c
	$(CC) $(CFLAGS) -DSTATIC_FABRIC -o $@ pins.c $(call package,ummunotify) $(STATIC_FABRIC)

$(STAGE)/lib/pins.so: pins.c
	$(CC) $(CFLAGS) -shared -fPIC -o $@ pins.c $(call package,ummunotify) -libverbs

$(BIN)/coarrays: coarrays.f90 once.c
	$(CC) $(CFLAGS) -c -o $(STAGE)/once.o once.c
	mpif90.openmpi -g -Wall -Werror -fcoarray=lib -o $@ coarrays.f90 $(ONCE:once.c=$(STAGE)/once.o) \
		$(shell pkg-config --libs caf-openmpi)

$(BIN)/mpi-mpich: mpi.c once.c
	mpicc.mpich $(CFLAGS) -o $@ mpi.c $(ONCE)

$(STAGE)/lib/mpi.so: mpi.c
	mpicc.openmpi $(CFLAGS) -shared -fPIC -o $@ mpi.c

$(STAGE)/lib/mpi-mpich.so: mpi.c
	mpicc.mpich $(CFLAGS) -shared -fPIC -o $@ mpi.c

# The harness passes OTHER_MPIS, where it has installed them.
$(OTHERS): $(BIN)/other-%: mpi.c once.c
	$(CC) $(CFLAGS) -isystem $(OTHER_MPIS)/$*/include -o $@ mpi.c $(ONCE) -L$(OTHER_MPIS)/$*/lib -lmpi \
		-Wl,-rpath,$(OTHER_MPIS)/$*/lib

$(BIN)/start $(BIN)/ordinary: $(BIN)/%: %.c
	$(CC) $(CFLAGS) -o $@ $*.c

$(BIN)/slurmstepd: slurmstepd.c check.h
	$(CC) $(CFLAGS) -Wno-unused-parameter -rdynamic -o $@ slurmstepd.c

$(BIN)/confined: confined.c
	$(CC) $(CFLAGS) -o $@ confined.c -libverbs -Wl,-z,now

$(STAGE)/lib/confined.so: confined.c
	$(CC) $(CFLAGS) -DLIBRARY -shared -fPIC -o $@ confined.c -libverbs

$(BIN)/shim: shim.c
	$(CC) $(CFLAGS) -DLIBRARY -shared -fPIC -o $(STAGE)/lib/libshim.so shim.c
	$(CC) $(CFLAGS) -o $@ shim.c -L$(STAGE)/lib -lshim

$(BIN)/pins-asan: SANITIZER = address
$(BIN)/pins-tsan: SANITIZER = thread
$(BIN)/pins-asan $(BIN)/pins-tsan: pins.c
	$(CC) $(CFLAGS) -fsanitize=$(SANITIZER) -o $@ pins.c $(call package,ummunotify) -libverbs

# UCX wants two more libraries, one with a version.
$(CUDA): cuda.c cuda.h
	mkdir -p $(@D)
	echo 'libcudart.so.13 { cudaGetSymbolSize; };' >$(@D)/versions
	$(CC) $(CFLAGS) -Wno-unused-parameter -shared -fPIC -o $@ cuda.c -Wl,-soname,$(@F),--version-script=$(@D)/versions
	ln -sf $(@F) $(@D)/libcudart.so.13
	ln -sf $(@F) $(@D)/libnvidia-ml.so.1

$(BIN)/gpu: gpu.c $(CUDA) $(STAGE)/include/ummunotify.h
	$(CC) $(CFLAGS) -o $@ gpu.c $(CUDA) $(call package,ummunotify) -libverbs -Wl,-rpath,$(dir $(CUDA))

# The same stand-in under HIP's names, and a program that has only that.
HIP := $(STAGE)/hip/libamdhip64.so.7
AS_HIP := -DcuPointerGetAttribute=hipPointerGetAttribute -DcuInit=hipGetLastError
$(BIN)/gpu-hip: gpu.c cuda.c cuda.h $(STAGE)/include/ummunotify.h
	mkdir -p $(dir $(HIP))
	$(CC) $(CFLAGS) $(AS_HIP) -Wno-unused-parameter -shared -fPIC -o $(HIP) cuda.c -Wl,-soname,$(notdir $(HIP))
	$(CC) $(CFLAGS) $(AS_HIP) -o $@ gpu.c $(HIP) $(call package,ummunotify) -libverbs -Wl,-rpath,$(dir $(HIP))

$(BIN)/gpu-ucp: ucp.c $(CUDA)
	$(CC) $(CFLAGS) -DGPU -isystem $(OTHER_MPIS)/conda/include -o $@ ucp.c $(CUDA) -L$(OTHER_MPIS)/conda/lib -lucp \
		-Wl,-rpath-link,$(OTHER_MPIS)/conda/lib

$(STAGE)/inlined-conda: $(STAGE)/inlined
	rm -rf $@ && mkdir $@
	ln -st $@ $(OTHER_MPIS)/conda/lib/ucx
	cp -Lt $@ $(addprefix $(OTHER_MPIS)/conda/lib/,libucp.so.0 libucs.so.0)
	patchelf --rename-dynamic-symbols $</names $@/libucp.so.0 $@/libucs.so.0

# A program whose loader looks like that of a glibc before 2.34, and not like ours.
$(BIN)/elder: ucp.c Makefile
	LC_ALL=C sed 's/GLIBC_2\.34/GLIBC_2.33/g' /lib64/ld-linux-x86-64.so.2 >$(STAGE)/lib/ld-elder.so
	printf 1 | dd of=$(STAGE)/lib/ld-elder.so bs=1 seek=15 conv=notrunc status=none
	chmod +x $(STAGE)/lib/ld-elder.so
	$(CC) $(CFLAGS) -o $@ ucp.c -lucp -Wl,--dynamic-linker=$(STAGE)/lib/ld-elder.so

$(BIN)/ucp: ucp.c
	$(CC) $(CFLAGS) -o $@ ucp.c -lucp

$(STAGE)/lib/ucp.so: ucp.c
	$(CC) $(CFLAGS) -shared -fPIC -o $@ ucp.c -lucp

$(BIN)/pinner: pinner.c
	$(CC) $(CFLAGS) -o $@ pinner.c -libverbs $(call package,ummunotify-fabric) -Wl,-rpath,$(STAGE)/lib

$(BIN)/plugins: plugins.c once.c
	$(CC) $(CFLAGS) -o $@ plugins.c $(ONCE)

$(BIN)/rcache: rcache.c
	$(CC) $(CFLAGS) -Wno-unused-parameter -o $@ rcache.c -lucs -lucm -libverbs

$(STAGE)/lib/rcache.so: rcache.c
	$(CC) $(CFLAGS) -Wno-unused-parameter -shared -fPIC -o $@ rcache.c -lucs -lucm -libverbs

$(STAGE)/lib/fabric.so: fabric.c
	$(CC) $(CFLAGS) -shared -fPIC -o $@ fabric.c -lfabric

$(patsubst %,$(STAGE)/lib/lib%.so,old-module once patches short slow-locks tool window): $(STAGE)/lib/lib%.so: %.c
	$(CC) $(CFLAGS) -shared -fPIC -o $@ $*.c

$(STAGE)/providers/libmock-fi.so: provider.c
	mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC -o $@ provider.c

SYSTEM := /usr/lib/x86_64-linux-gnu
UCX_VERSION = $(shell pkg-config --modversion ucx)

# Second copies of the libraries under other names, as in a Python wheel, and plugins that use them.
$(STAGE)/twin: RENAME = -e 's/\(libuc[mstp]\.so\)\.0/\1.7/g; s/\(libfabric\.so\)\.1/\1.7/g' \
	-e 's/$(UCX_VERSION)/$(basename $(UCX_VERSION)).9/g'
$(STAGE)/twin: $(STAGE)/lib/fabric.so $(STAGE)/lib/rcache.so
	rm -rf $@ && mkdir $@
	for name in ucm ucs uct ucp fabric; do \
		LC_ALL=C sed $(RENAME) $(SYSTEM)/lib$$name.so >$@/lib$$name.so.7; done
	ln -s libucp.so.7 $@/libucp.so.0
	for name in fabric rcache; do LC_ALL=C sed $(RENAME) $(STAGE)/lib/$$name.so >$@/$$name.so; done

# A UCX that claims a release which does not exist yet.
$(STAGE)/future:
	mkdir $@
	cp $(SYSTEM)/libucs.so.0 $@
	ln -s $(SYSTEM)/ucx $@
	LC_ALL=C sed 's/$(UCX_VERSION)/1.99.9/g' $(SYSTEM)/libucp.so.0 >$@/libucp.so.0

# The same, whose UCP looks regions up with a call that does not come to us.
$(STAGE)/inlined: $(STAGE)/future
	rm -rf $@ && cp -a $< $@
	echo 'ucs_pgtable_lookup inlined_lookup' >$@/names
	patchelf --rename-dynamic-symbols $@/names $@/libucp.so.0 $@/libucs.so.0

# The harness passes OLD_STACKS, where it has unpacked Debian 12's packages.
# Optimised, atol becomes a call that older glibc lacks.
$(OLD): OLD_LIB = $(OLD_STACKS)/debian$(SYSTEM)
$(OLD): $(BIN)/old-%: %.c
	$(CC) $(CFLAGS) -O0 -isystem $(OLD_STACKS)/debian/usr/include -o $@ $*.c -L$(OLD_LIB) \
		-Wl,--as-needed,-rpath-link,$(OLD_LIB) -lfabric -lucp

$(BIN)/ucx-example: ../../userspace/capi/examples/ucx.c
	$(CC) $(CFLAGS) -Wno-unused-parameter -o $@ $< $(call package,ummunotify) -lucs -lucm

# The harness passes CONTAINERS, where it has installed a UCX for old glibc, and that glibc's root and compiler.
$(STAGE)/images: rcache.c show.c buffer.h check.h Makefile
	rm -rf $@ $@.new
	for image in $@.new/glibc $@.new/musl; do \
		mkdir -p $(addprefix $$image/,bin lib etc dev mnt/9 proc sys tmp var/tmp .singularity.d/env) && \
		touch $$image/etc/passwd $$image/etc/group $$image/.singularity.d/env/99-base.sh && \
		cp /bin/busybox $$image/bin/sh || exit; done
	printf '#!/bin/sh\nexec "$$@"\n' | install /dev/stdin $@.new/glibc/.singularity.d/runscript
	printf '#!/bin/sh\n' | install /dev/stdin $@.new/glibc/.singularity.d/startscript
	$(OLD_CC) $(CFLAGS) -Wno-unused-parameter -DMADV_PAGEOUT=21 -nostdinc -isystem $(OLD_ROOT)/usr/include \
		-isystem $(shell $(CC) -print-file-name=include) -isystem $(CONTAINERS)/include -o $@.new/glibc/bin/rcache \
		rcache.c -L$(CONTAINERS)/lib -Wl,-rpath-link,$(CONTAINERS)/lib -lucs -lucm -libverbs -lpthread
	ln -s lib $@.new/glibc/lib64
	cp -Lt $@.new/glibc/lib $(addprefix $(CONTAINERS)/lib/,libucp.so.0 libgcc_s.so.1)
	for file in bin/rcache lib/libucp.so.0; do $(OLD_ROOT)/lib64/ld-linux-x86-64.so.2 \
		--library-path $(OLD_ROOT)/lib64:$(CONTAINERS)/lib --list $@.new/glibc/$$file; done | \
		grep -o '/[^ ]* (' | tr -d '(' | sort -u | xargs cp -Lnt $@.new/glibc/lib
	cp -Ln $(addprefix $(OLD_ROOT)/lib64/,libutil.so.1 librt.so.1 libm.so.6 libdl.so.2) $@.new/glibc/lib
	cp -P --remove-destination $(OLD_ROOT)/lib64/ld-* $@.new/glibc/lib
	musl-gcc -Wall -Wextra -Werror -o $@.new/musl/bin/show show.c
	cp -L /lib/ld-musl-x86_64.so.1 $@.new/musl/lib
	mv $@.new $@
