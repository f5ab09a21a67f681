"""Two ranks of mpi4py. Between two messages, one of them gives its buffer new pages."""

import mmap
import os

from mpi4py import MPI

LENGTH = 128 << 10
WORLD = MPI.COMM_WORLD


def two_sided(buffer):
    if WORLD.rank == 0:
        WORLD.Send(buffer, 1)
    else:
        WORLD.Recv(buffer, 0)


def one_sided(buffer):
    window = MPI.Win.Create(buffer if WORLD.rank == 1 else None, comm=WORLD)
    window.Fence()
    if WORLD.rank == 0:
        window.Put(buffer, 1)
    window.Fence()
    window.Free()


def arrives(move, buffer, byte):
    buffer[:] = (byte if WORLD.rank == 0 else b"\0") * LENGTH
    move(buffer)
    return buffer[:] == byte * LENGTH


for move in (two_sided, one_sided):
    for rank, side in enumerate(("sender", "receiver")):
        file = os.memfd_create("buffer")
        os.ftruncate(file, LENGTH)
        with mmap.mmap(file, LENGTH) as buffer:
            assert arrives(move, buffer, b"a")
            if WORLD.rank == rank:
                os.ftruncate(file, 0)
                os.ftruncate(file, LENGTH)
            verdict = "right" if arrives(move, buffer, b"b") else "WRONG"
        if WORLD.rank == 1:
            print(f"{move.__name__}, at the {side}: {verdict}", flush=True)
