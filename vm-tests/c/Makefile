# The C programs of the VM tests. The harness passes STAGE, where it has installed the libraries,
# and whose bin/ is on the guest's PATH.

CFLAGS := -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -I$(STAGE)/include
BIN := $(STAGE)/bin
LIBRARY := $(STAGE)/lib/libummunotify.a
package = $(shell PKG_CONFIG_PATH=$(STAGE)/lib/pkgconfig pkg-config --cflags --libs $1)

PROGRAMS := $(addprefix $(BIN)/,client64 client32 release release-static capi capi-c++ \
	capi-static capi-asan fabric fabric-linked mpi)

.PHONY: all examples
all: $(PROGRAMS)
examples: $(BIN)/ucx-example

$(PROGRAMS): check.h $(LIBRARY) $(wildcard $(STAGE)/include/*.h $(STAGE)/include/linux/*.h)

$(BIN)/client64 $(BIN)/client32: $(BIN)/client%: client.c
	$(CC) $(CFLAGS) -m$* -o $@ client.c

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

$(BIN)/ucx-example: ../../userspace/capi/examples/ucx.c $(LIBRARY)
	$(CC) $(CFLAGS) -Wno-unused-parameter -o $@ $< $(call package,ummunotify) -lucs -lucm
