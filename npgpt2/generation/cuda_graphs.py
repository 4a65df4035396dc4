"""The CUDA graphs of generation and their KV cache, which a model keeps from one call to the next.

An engine holds a model's weights and config on a device. A step is a function that is replayed as a graph.
"""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from npgpt2.core import Array
from npgpt2.engine import Engine

if TYPE_CHECKING:
    from npgpt2.kernels.cuda.graphs import CapturedGraph

MIN_RETAINED_BYTES = 1 << 26  # an idle runner may hold this much, or the size of the weights if larger

_idle_runners: dict[int, "CudaGraphRunner"] = {}  # by the id of each model's token embedding


class GraphedStep:
    """A function of device `buffers` at fixed addresses, captured as a CUDA graph on its first run."""

    def __init__(self, buffers: list[Array]) -> None:
        self.buffers = buffers
        self.captured: CapturedGraph | None = None

    def run(self, function: Callable[..., Any]) -> Any:
        """Return function(*buffers), which the next run overwrites. Pass the same `function` every time."""
        from npgpt2.kernels.cuda.graphs import CapturedGraph  # which imports CuPy

        if self.captured and self.captured.graph:
            self.captured.replay()
        else:
            self.captured = CapturedGraph(lambda: function(*self.buffers))
        return self.captured.result

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in [*self.buffers, self.captured] if x is not None)


class CudaGraphRunner:
    """Holds a KV cache and the CUDA graphs that were captured on it. It serves one `generate` at a time.

    It keeps no weight alive. A graph reads the weights at the addresses that they had during its capture: so
    it follows any change in place, and is captured again if a weight is replaced.
    """

    def __init__(self, engine: Engine, batch_size: int, max_seq_len: int) -> None:
        # The length is rounded up, as far as memory allows, so that the cache also fits later calls.
        multiple = 256 if batch_size <= 8 else 32
        rounded = min(math.ceil(max_seq_len / multiple) * multiple, engine.config.n_positions)
        affordable = engine.get_max_count_on_gpu(rounded, batch_size * engine.cache_bytes_per_token)
        self.batch_size, self.max_seq_len = batch_size, max(max_seq_len, affordable)
        self.architecture = engine.config, engine.vocab_size
        self.cache = engine.make_cache(batch_size, self.max_seq_len)
        self.steps: dict[object, GraphedStep] = {}
        self.weights: dict[str, weakref.ref[Any]] = {}  # that the steps were captured with
        self.finalizer: object = None  # removes it from `_idle_runners` when the model is freed

    @classmethod
    def acquire(cls, engine: Engine, batch_size: int, max_seq_len: int) -> "CudaGraphRunner":
        """Return the model's idle runner if it is large enough, and otherwise a new one."""
        if idle := _idle_runners.pop(id(engine.params["wte.weight"]), None):
            is_large_enough = idle.batch_size >= batch_size and idle.max_seq_len >= max_seq_len
            if is_large_enough and idle.architecture == (engine.config, engine.vocab_size):
                return idle
            del idle  # before its replacement is allocated
        return cls(engine, batch_size, max_seq_len)

    def release(self, engine: Engine) -> None:
        """Keep this runner for the next `acquire`, unless it is too large. No GPU work may be pending."""
        byte_count = self.cache.kv.nbytes + sum(step.nbytes for step in self.steps.values())
        if byte_count <= max(engine.weight_bytes, MIN_RETAINED_BYTES):
            key = id(engine.params["wte.weight"])
            self.finalizer = weakref.ref(engine.params["wte.weight"], lambda _: _idle_runners.pop(key, None))
            _idle_runners[key] = self

    def pad_batch_size(self, sequence_count: int) -> int:
        """Round `sequence_count` up to one of a few batch sizes, since each size needs its own capture."""
        multiple = min(64, 1 << (sequence_count - 1).bit_length())
        return min(math.ceil(sequence_count / multiple) * multiple, self.batch_size)

    def get_step(self, engine: Engine, name: str, *templates: Array) -> GraphedStep:
        """Return the cached step for `name` and the shapes of `templates`, or create it.

        A new step has an uninitialized device buffer with the shape and dtype of each template.
        """
        captured_ids = {name: id(weight()) for name, weight in self.weights.items()}
        if captured_ids != {name: id(weight) for name, weight in engine.params.items()}:
            self.steps = {}
            self.weights = {name: weakref.ref(weight) for name, weight in engine.params.items()}
        key = name, *(x.shape for x in templates)
        if key not in self.steps:
            self.steps[key] = GraphedStep([engine.xp.empty(x.shape, x.dtype) for x in templates])
        return self.steps[key]
