# The C programs of the VM tests. The harness passes STAGE, whose bin/ is on the guest's PATH.

CFLAGS := -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -I../../uapi/include
BIN := $(STAGE)/bin

all: $(addprefix $(BIN)/,client64 client32 release release-static)

$(BIN)/client%: client.c check.h ../../uapi/include/linux/ummunotify.h
	$(CC) $(CFLAGS) -m$* -o $@ $<

$(BIN)/release: release.c check.h
	$(CC) $(CFLAGS) -o $@ $<

$(BIN)/release-static: release.c check.h
	$(CC) $(CFLAGS) -DSTATIC -static -o $@ $<
