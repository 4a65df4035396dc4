"""Matmuls, each computed in the way that suits its number of rows.

BLAS first packs (copies) both operands, which takes much of the time if the input has few rows. OpenBLAS's
AVX-512 kernels have a "small GEMM" that does not pack, so where it exists, such a matmul runs as a stack of
small ones. A panel is a group of weight rows that are multiplied at once, and its height is their number.
"""

import functools
import itertools
import math
import time
from contextlib import nullcontext

import numpy as np

from npgpt2.core import Array, ops
from npgpt2.kernels import threads
from npgpt2.kernels.threads import CHUNK_ELEMENTS, split_range
from npgpt2.runtime.memory import empty

MAX_MULTIPLY_ADDS = 1_000_000  # in a small GEMM
VECTOR_SIZE = 16  # float32 numbers in a register, and in a cache line
MAX_GEMV_ROWS, MAX_PANEL_ROWS = 7, 128
MAX_RANGE_OUTPUTS = 2048  # in one task, where panels are not used: more would not stay in the cache
MAIN_THREAD_EXTRA_ELEMENTS = 200_000  # weights that the main thread reads while a worker wakes


class _ContentionMonitor:
    """Detects that other processes are using the CPU cores.

    BLAS's threads wait by spinning, so each call then stalls for a time slice, and decoding is many times
    slower. The thread pool's workers sleep instead, so `linear` uses them until the time `contended_until`.
    """

    def __init__(self) -> None:
        self.stall_rate = 0.0  # of the recent calls
        self.contended_until = 0.0

    def record_call(self, start: float, end: float, byte_count: int) -> None:
        """Record a GEMV that read `byte_count` bytes of weights. Frequent stalls extend `contended_until`."""
        has_stalled = end - start > 1e-3 + byte_count / 5e9
        self.stall_rate += (has_stalled - self.stall_rate) / 16
        if has_stalled and self.stall_rate > 0.15:
            self.contended_until = end + 0.25


contention = _ContentionMonitor()


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Return x @ weight.T + bias."""
    row_count = x.size // x.shape[-1]
    if row_count * weight.size < CHUNK_ELEMENTS:  # too little for BLAS to start its threads
        return ops.linear(x, weight, bias)
    if row_count == 1 and (start := time.perf_counter()) > contention.contended_until:
        with threads.lock if threads.get_thread_count() > 1 else nullcontext():
            y = ops.linear(x, weight, bias)  # on BLAS's own threads, which start fastest
        contention.record_call(start, time.perf_counter(), weight.nbytes)
        return y
    multiply = _multiply_by_panels if row_count <= MAX_PANEL_ROWS else _multiply_by_blocks
    return multiply(x.reshape(row_count, -1), weight, bias).reshape(*x.shape[:-1], -1)


def _multiply_by_blocks(x: Array, weight: Array, bias: Array | None) -> Array:
    """Return x @ weight.T + bias, with each thread computing one block of the result."""
    y = empty((len(x), len(weight)), x.dtype)

    def compute_block(block: tuple[slice, slice]) -> None:
        tokens, outputs = block
        out = np.matmul(x[tokens], weight[outputs].T, out=y[block])
        if bias is not None:
            out += bias[outputs]

    threads.parallel_map(compute_block, _split_blocks(y, _get_worker_count(x, weight)))
    return y


def _multiply_by_panels(x: Array, weight: Array, bias: Array | None) -> Array:
    """Return x @ weight.T + bias. Each thread takes some rows of `weight`, in panels that fit the cache.

    With few rows, most of a matmul's time goes to reading the weights and to BLAS's packing of them.
    """
    M, K = x.shape
    # OpenBLAS without AVX-512 packs even the smallest matmul.
    has_packed_panels = threads.can_control_blas_threads() and not has_small_gemm()
    padded_count = M + -M % 32 if -M % 32 < 12 else M  # the small GEMM is fastest on a multiple of 32 rows
    y, range_count = empty((M, len(weight)), x.dtype), _get_worker_count(x, weight)
    height = min(_get_panel_height(padded_count, K), 16 * math.ceil(len(weight) / (16 * range_count)))
    is_aligned = M > 8 and height and not has_packed_panels
    columns = align_operand(x.T, padded_count) if is_aligned else x.T

    def compute_outputs(outputs: slice) -> None:
        matrix = weight[outputs]
        panel_height = height if height and len(matrix) % height == 0 else len(matrix)
        if M == 1 or (has_packed_panels and M <= MAX_GEMV_ROWS):  # the first row's GEMV caches the panel
            result = (matrix.reshape(-1, 1, panel_height, K) @ x[:, :, None])[..., 0].swapaxes(0, 1)
        elif has_packed_panels:
            result = (x @ matrix.reshape(-1, panel_height, K).mT).swapaxes(0, 1)
        else:  # with the weights on the left, the small GEMM does not pack them
            transposed = np.empty((len(matrix), columns.shape[1]), y.dtype)
            panels = _interleave_rows(matrix, panel_height)
            np.matmul(panels, columns, out=_interleave_rows(transposed, panel_height))
            result = transposed.T[:M]
        addend = 0 if bias is None else bias[outputs].reshape(result.shape[1:])
        np.add(result, addend, out=y[:, outputs].reshape(result.shape))

    if not height:
        range_count *= math.ceil(len(weight) / (range_count * MAX_RANGE_OUTPUTS))
    extra_count = MAIN_THREAD_EXTRA_ELEMENTS * 16 // (16 + M) // K
    threads.parallel_map(compute_outputs, _split_outputs(len(weight), height or 16, range_count, extra_count))
    return y


def _interleave_rows(matrix: Array, height: int) -> Array:
    """View `matrix` as n panels of `height` rows, where panel i holds the rows i, i + n, i + 2n and so on.

    Successive panels then read memory sequentially.
    """
    return matrix.reshape(height, -1, matrix.shape[1]).swapaxes(0, 1)


@functools.cache
def _get_panel_height(row_count: int, width: int) -> int:
    """Return how many weight rows to multiply at once with an input [row_count, width], or 0 for no split."""
    if has_small_gemm():
        heights = (4,) if row_count <= 8 else (12, 6) if row_count <= 32 else (12,)
        return next((n for n in heights if n * row_count * width <= MAX_MULTIPLY_ADDS), 0)
    if not threads.can_control_blas_threads():
        return 0
    return 32 if row_count <= MAX_GEMV_ROWS else 96 if row_count <= 32 else 192


@functools.lru_cache(1024)
def _split_outputs(size: int, multiple: int, count: int, extra_count: int) -> list[slice]:
    """Split range(size) into up to `count` slices that end at multiples of `multiple`, and a remainder.

    The first slice is about `extra_count` longer than the others.
    """
    end = size // multiple * multiple
    step = max(0, end - extra_count) / count
    stops = [end - round(step * index / multiple) * multiple for index in reversed(range(count))]
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *stops, size]) if start < stop]


def _get_worker_count(x: Array, weight: Array) -> int:
    """Return the thread count for x @ weight.T. Reading a weight takes as long as 16 multiply-adds."""
    return max(1, min(threads.get_thread_count(), weight.size * (16 + len(x)) // (16 * CHUNK_ELEMENTS)))


def linear_backward(d_y: Array, x: Array | None, weight: Array) -> tuple[Array, Array, Array]:
    """Return the gradients d_x, d_weight and d_bias of `linear`. If `x` is None, the last two are None."""
    d_rows = d_y.reshape(-1, d_y.shape[-1])
    d_x, count = empty((len(d_rows), weight.shape[1]), weight.dtype), _get_worker_count(d_rows, weight)
    matmuls, d_weight, d_bias = [(d_rows, weight, d_x)], None, None
    if x is not None:
        d_weight, d_bias = empty(weight.shape, weight.dtype), np.empty((1, len(weight)), weight.dtype)
        matmuls.append((d_rows.T, x.reshape(d_x.shape), d_weight))
        count = count if count % 2 else count // 2  # the two equally large matmuls share the threads
    tasks = [(a[r], b[:, c], out[r, c]) for a, b, out in matmuls for r, c in _split_blocks(out, count)]
    if d_bias is not None:
        tasks.append((np.ones((1, len(d_rows)), weight.dtype), d_rows, d_bias))
    threads.parallel_map(lambda task: np.matmul(*task), tasks)
    return d_x.reshape(*d_y.shape[:-1], -1), d_weight, None if d_bias is None else d_bias[0]


def _split_blocks(result: Array, count: int) -> list[tuple[slice, slice]]:
    """Split `result` into `count` (rows, columns) blocks, nearly square so that BLAS packs the least."""
    row_count, column_count = result.shape
    band_count = math.gcd(count, 2 ** round(math.log2(max(1, count * row_count / column_count)) / 2))
    rows, columns = split_range(row_count, band_count), split_range(column_count, count // band_count, 16)
    return list(itertools.product(rows, columns))


@functools.cache
def has_small_gemm() -> bool:
    """Return whether every BLAS library is OpenBLAS with its AVX-512 kernels."""
    kernels = {getattr(library, "architecture", None) for library in threads.get_blas_libraries()}
    return threads.can_control_blas_threads() and kernels <= {"SkylakeX", "Cooperlake", "SapphireRapids"}


def align_operand(x: Array, width: int = 0) -> Array:
    """Return a copy of x whose rows start on cache lines, and are padded with zeros to `width`."""
    length = x.shape[-1]
    line_count = math.ceil(max(length, width) / VECTOR_SIZE)
    if line_count > 4:  # rows that lie a power of two apart would evict each other from the cache
        line_count |= 1
    copy = empty((*x.shape[:-1], line_count * VECTOR_SIZE), x.dtype, aligned=True)[..., : max(length, width)]
    copy[..., :length] = x
    if length < width:
        copy[..., length:] = 0
    return copy


def matmul(a: Array, b: Array, scratch: Array | None = None) -> Array:
    """Return a @ b, computed a few rows of `a` at a time where the small GEMM applies.

    If the 1-D buffer `scratch` is given, the result overwrites its first elements and is a view of them.
    """
    (*batch, M, K), N = a.shape, b.shape[-1]
    shape, max_height = (*batch, M, N), MAX_MULTIPLY_ADDS // (K * N)
    out = np.empty(shape, a.dtype) if scratch is None else scratch[: math.prod(shape)].reshape(shape)
    if not (4 <= max_height < M and has_small_gemm()):
        return np.matmul(a, b, out=out)
    height = 2 ** int(math.log2(max_height))
    end = M - M % height
    stack, outputs = (x[..., :end, :].reshape(*batch, -1, height, x.shape[-1]) for x in (a, out))
    np.matmul(stack, b[..., None, :, :], out=outputs)
    if end < M:
        np.matmul(a[..., end:, :], b, out=out[..., end:, :])
    return out
