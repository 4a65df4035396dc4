"""A function's kernel launches, captured once and replayed as one CUDA graph."""

from collections.abc import Callable
from typing import Any

import cupy


class CapturedGraph:
    """Runs `function` once, and then captures its launches as a CUDA graph that `replay` launches.

    `result` is the function's return value. A replay overwrites its arrays, whose memory is freed with this
    object. `graph` is None if the capture failed.

    A graph's addresses and scalars are fixed at capture. So the function must read its variable inputs from
    device arrays at fixed addresses, and must not use CuPy's matmul, copy from the host, or synchronize.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        # The first run loads any new kernel. It allocates from a private pool.
        allocate, blocks, allocations = cupy.cuda.get_allocator(), list[Any](), list[tuple[int, int]]()

        def allocate_block(size: int) -> Any:
            blocks.append(allocate(size))
            # The pool must not own the block: a reference cycle among its chunks would delay freeing it.
            return _make_unowned_pointer(blocks[-1].ptr, size)

        pool, self.blocks = cupy.cuda.MemoryPool(allocate_block), blocks

        def record_allocation(size: int) -> Any:
            pointer = pool.malloc(size)
            allocations.append((size, pointer.ptr))
            return pointer

        with cupy.cuda.using_allocator(record_allocation):
            self.result = function()

        # The capture executes nothing. It receives the same memory in the same order, and so allocates none.
        remaining = iter(allocations)

        def repeat_allocation(size: int) -> Any:
            expected_size, address = next(remaining)
            assert size == expected_size, f"the capture allocated {size} bytes, expected {expected_size}"
            return _make_unowned_pointer(address, size)

        self.graph = None
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(repeat_allocation):
            try:
                stream.begin_capture()
                try:
                    function()
                finally:
                    graph = stream.end_capture()
                self.graph = graph
            except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError):
                pass  # another thread invalidates a capture if it synchronizes the device; `result` is valid

    @property
    def nbytes(self) -> int:
        return sum(block.mem.size for block in self.blocks)

    def replay(self) -> None:
        """Launch the graph on the current stream. The capture must have succeeded."""
        assert self.graph
        self.graph.launch()


def _make_unowned_pointer(address: int, size: int) -> Any:
    memory = cupy.cuda.UnownedMemory(address, size, None, cupy.cuda.Device().id)
    return cupy.cuda.MemoryPointer(memory, 0)
