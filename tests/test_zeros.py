"""Memory that is made ready before it is needed."""

import numpy as np

from kvfold.zeros import ReadyZeros


def test_pieces_are_zero_aligned_and_apart_until_the_memory_runs_out():
    ready = ReadyZeros(1000)
    first, second = (np.frombuffer(ready.take(size), np.uint8) for size in (100, 800))
    first[:] = 1
    assert (first.ctypes.data % 64, second.ctypes.data - first.ctypes.data, second.any()) == (0, 128, False)
    assert ready.take(41) is None
    assert len(ready.take(40)) == 40


def test_what_was_taken_survives_the_thread_and_closing():
    ready = ReadyZeros(70 << 20)
    taken = np.frombuffer(ready.take((40 << 20) + 5), np.uint8)
    taken[:] = 7
    ready.close()
    assert ready.take(1) is None
    del ready
    assert (taken == 7).all()
