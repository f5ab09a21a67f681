"""transfer.py nixl|mooncake [truncate]: moves a buffer between two of that wheel's agents."""

import ctypes
import mmap
import os
import sys
import time

LENGTH = 128 << 10
FILES = [os.memfd_create("buffer") for _ in range(2)]
for file in FILES:
    os.ftruncate(file, LENGTH)
SOURCE, TARGET = BUFFERS = [mmap.mmap(file, LENGTH) for file in FILES]
ADDRESSES = [ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in BUFFERS]


def nixl():
    from nixl_cu12._api import nixl_agent, nixl_agent_config

    agents = [nixl_agent(name, nixl_agent_config(backends=["UCX"])) for name in "ab"]
    for agent, address in zip(agents, ADDRESSES):
        agent.register_memory([(address, LENGTH, 0, "")], "DRAM")
    reader = agents[1]
    peer = reader.add_remote_agent(agents[0].get_agent_metadata())
    theirs, ours = (reader.get_xfer_descs([(at, LENGTH, 0)], "DRAM") for at in ADDRESSES)

    def move():
        handle = reader.initialize_xfer("READ", ours, theirs, peer)
        reader.transfer(handle)
        while reader.check_xfer_state(handle) == "PROC":
            agents[0].get_new_notifs()
            time.sleep(0.01)

    return move


def mooncake():
    from mooncake.engine import TransferEngine

    engines = [TransferEngine(), TransferEngine()]
    for engine, address in zip(engines, ADDRESSES):
        assert engine.initialize("192.0.2.1", "P2PHANDSHAKE", "rdma", "rxe0") == 0
        assert engine.register_memory(address, LENGTH) == 0
    peer = f"192.0.2.1:{engines[0].get_rpc_port()}"
    return lambda: engines[1].transfer_sync_read(peer, ADDRESSES[1], ADDRESSES[0], LENGTH)


move = {"nixl": nixl, "mooncake": mooncake}[sys.argv[1]]()
for byte in b"a", b"b":
    SOURCE[:] = byte * LENGTH
    move()
    assert TARGET[:] == SOURCE[:], "WRONG"
    if sys.argv[2:]:
        os.ftruncate(FILES[0], 0)
        os.ftruncate(FILES[0], LENGTH)
        time.sleep(2)
print("right")
