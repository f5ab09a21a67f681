# The C programs of the VM tests. The harness passes STAGE, where it has installed the libraries,
# and whose bin/ is on the guest's PATH.

CFLAGS := -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -I../../uapi/include
BIN := $(STAGE)/bin
LIBRARY := $(STAGE)/lib/libummunotify.a
package = $(shell PKG_CONFIG_PATH=$(STAGE)/lib/pkgconfig pkg-config --cflags --libs $1)

# Those that need only libc, and so run in the arm64 guest too.
BARE := $(addprefix $(BIN)/,client64 release release-static)
PROGRAMS := $(addprefix $(BIN)/,client32 capi capi-c++ capi-static capi-asan fabric fabric-linked \
	mpi ucx-example)

.PHONY: all bare
all: $(BARE) $(PROGRAMS)
bare: $(BARE)

$(BARE) $(PROGRAMS): check.h ../../uapi/include/linux/ummunotify.h
$(PROGRAMS): $(LIBRARY) $(wildcard $(STAGE)/include/*.h)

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

$(BIN)/fabric: fabric.c
	$(CC) $(CFLAGS) -o $@ fabric.c -lfabric

# libfabric comes first, so that nothing is interposed, and only the explicit call acts.
$(BIN)/fabric-linked: fabric.c
	$(CC) $(CFLAGS) -DLINKED -o $@ fabric.c -lfabric $(call package,ummunotify-fabric)

$(BIN)/mpi: mpi.c
	mpicc $(CFLAGS) -o $@ mpi.c

$(BIN)/ucx-example: ../../userspace/capi/examples/ucx.c
	$(CC) $(CFLAGS) -Wno-unused-parameter -o $@ $< $(call package,ummunotify) -lucs -lucm
