"""Host memory: its limit, and a caching allocator for large arrays."""

import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from npgpt2.config import Config
from npgpt2.core import Array, Params
from npgpt2.core.params import get_param_shapes
from npgpt2.display import ArrayDict
from npgpt2.errors import ResourceError

MAX_UNCHECKED_BYTES = 1 << 25
SYSTEM_ROOT = Path("/")
MIN_POOLED_BYTES = 1 << 18  # malloc caches smaller blocks itself
CACHE_LINE_BYTES = 64  # vector loads are slow across two lines
IDLE_TIMEOUT_SECONDS = 30.0  # after which a free block returns to the system
BUFFER_SIZE = 512  # for `np.setbufsize`: at the default, NumPy copies rows to broadcast, at half the speed
SLACK_BYTES = 1 << 26  # the pool holds at most this plus 9/8 of its peak use


def check_available_memory(description: str, byte_count: int) -> None:
    """Raise `ResourceError` unless `byte_count` bytes are available: the system would kill the process later.

    `description` is the plural subject of the error message, such as "the weights".
    """
    if byte_count <= MAX_UNCHECKED_BYTES or byte_count <= _get_available_bytes():
        return
    pool.release_blocks()
    if byte_count > (available_bytes := _get_available_bytes()):
        raise ResourceError(
            f"{description} need {byte_count / 1e9:,.2f} GB, "
            f"but only {available_bytes / 1e9:,.2f} GB of memory is available"
        )


def allocate_params(config: Config, dtype: DTypeLike) -> Params:
    """Return uninitialized host weights, aligned to cache lines. They share one block, to get huge pages."""
    weight_shapes, itemsize = get_param_shapes(config), np.dtype(dtype).itemsize
    size = sum(math.prod(shape) * itemsize + CACHE_LINE_BYTES for shape in weight_shapes.values())
    check_available_memory("the weights", size)
    block = np.empty(size, np.uint8)
    params = ArrayDict()
    for name, shape in weight_shapes.items():
        start = -block.ctypes.data % CACHE_LINE_BYTES
        end = start + math.prod(shape) * itemsize
        params[name], block = block[start:end].view(dtype).reshape(shape), block[end:]
    return params


def get_memory_limit() -> int:
    """Return the lowest of the physical memory and the limits of enclosing cgroups (Docker, Slurm)."""
    limits = [2**62]  # bytes
    with suppress(AttributeError, ValueError):  # Windows has no sysconf, and does not overcommit
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _list_cgroup_limit_files():
        with suppress(OSError, ValueError):  # without a limit, the file is missing or holds "max"
            limits.append(int(path.read_bytes()))
    return min(limit for limit in limits if limit > 0)  # sysconf returns -1 for an unknown value


def _list_cgroup_limit_files() -> Iterator[Path]:
    with suppress(OSError):
        for line in (SYSTEM_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            group_path = Path(group.lstrip("/"))
            for directory in (group_path, *group_path.parents):
                if not controllers:  # cgroup v2
                    yield SYSTEM_ROOT / "sys/fs/cgroup" / directory / "memory.max"
                elif "memory" in controllers.split(","):
                    yield SYSTEM_ROOT / "sys/fs/cgroup" / controllers / directory / "memory.limit_in_bytes"


def _get_available_bytes() -> int:
    """Return the memory limit minus this process's resident memory, without its mapped files."""
    with suppress(OSError):
        _, resident_pages, mapped_pages, *_ = (SYSTEM_ROOT / "proc/self/statm").read_text().split()
        return get_memory_limit() - (int(resident_pages) - int(mapped_pages)) * os.sysconf("SC_PAGE_SIZE")
    return get_memory_limit()


class _BufferPool:
    """Caches freed blocks: the system takes longer to map fresh memory than most ops take to fill it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.used_blocks: dict[int, tuple[object, Array]] = {}  # each array's weak reference, and its block
        self.dead_references: list[object] = []  # appended at any time, when their arrays are freed
        self.free_blocks: list[tuple[float, Array]] = []  # with the time of freeing, oldest first
        self.used_bytes = self.free_bytes = self.peak_bytes = 0
        self.is_cleanup_started = False

    def allocate(self, count: int, dtype: np.dtype[np.generic]) -> Array:
        """Return an uninitialized array of `count` elements that starts on a cache line."""
        with self.lock:
            self._collect_blocks()
            block = self._take_block(count * dtype.itemsize + CACHE_LINE_BYTES)
            offset = -block.ctypes.data % CACHE_LINE_BYTES
            array = np.frombuffer(block.data, dtype, count, offset)  # its views keep it alive
            reference = weakref.ref(array, self.dead_references.append)
            self.used_blocks[id(reference)] = reference, block
            self.used_bytes += len(block)
            if not self.is_cleanup_started:
                self.is_cleanup_started = True
                with suppress(RuntimeError):  # with no thread, the peak use still bounds the pool
                    threading.Thread(target=self._run_cleanup, name="npgpt2", daemon=True).start()
            return array

    def release_blocks(self, max_free_bytes: float = 0, freed_before: float = 0) -> None:
        """Return free blocks to the system, oldest first, until at most `max_free_bytes` remain.

        Also return any that was freed before `freed_before`, a `time.monotonic()` timestamp.
        """
        with self.lock:
            self._collect_blocks()
            if self._evict_blocks(max_free_bytes, freed_before):
                self.peak_bytes = self.used_bytes + self.free_bytes

    def _collect_blocks(self) -> None:
        """Move the blocks of freed arrays to `free_blocks`."""
        while self.dead_references:
            _, block = self.used_blocks.pop(id(self.dead_references.pop(0)))
            self.free_blocks.append((time.monotonic(), block))
            self.used_bytes -= len(block)
            self.free_bytes += len(block)

    def _take_block(self, size: int) -> Array:
        """Return a block of at least `size` bytes: a free one, or a new one that may evict free blocks."""
        for index in reversed(range(len(self.free_blocks))):  # the latest may still be in a CPU cache
            if size <= len(block := self.free_blocks[index][1]) <= size + size // 2:
                del self.free_blocks[index]
                self.free_bytes -= len(block)
                return block
        size += size // 16  # the next batch may be a little longer
        self.peak_bytes = max(self.peak_bytes, self.used_bytes + size)
        self._evict_blocks(self.peak_bytes + self.peak_bytes // 8 + SLACK_BYTES - self.used_bytes - size)
        return np.empty(size, np.uint8)

    def _evict_blocks(self, max_free_bytes: float, freed_before: float = 0) -> bool:
        """Drop free blocks, oldest first, and return whether any was dropped."""
        blocks, initial_bytes = self.free_blocks, self.free_bytes
        while blocks and (self.free_bytes > max_free_bytes or blocks[0][0] < freed_before):
            self.free_bytes -= len(blocks.pop(0)[1])
        return self.free_bytes < initial_bytes

    def _run_cleanup(self) -> None:
        """Loop in a background thread, releasing idle blocks and any beyond an eighth of the memory."""
        max_free_bytes = get_memory_limit() // 8
        while True:
            time.sleep(IDLE_TIMEOUT_SECONDS / 30)
            self.release_blocks(max_free_bytes, time.monotonic() - IDLE_TIMEOUT_SECONDS)


pool = _BufferPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _BufferPool.__init__(pool))


def empty(shape: tuple[int, ...], dtype: DTypeLike, aligned: bool = False) -> Array:
    """Return an uninitialized array, as `np.empty` does. A large or `aligned` one starts on a cache line."""
    count, dtype = math.prod(shape), np.dtype(dtype)
    if count * dtype.itemsize >= MIN_POOLED_BYTES:
        return pool.allocate(count, dtype).reshape(shape)
    if not aligned:
        return np.empty(shape, dtype)
    block = np.empty(count * dtype.itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % CACHE_LINE_BYTES)
