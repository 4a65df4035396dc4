"""Test a module's KV cache: a prefill, single decode steps, a chunk of several tokens, and padding.

The module is the torch GPT-2 under test, and a `FeatureTester` compares its output with the reference model.
A convention is one way to create a cache and pass it between calls. The module must be correct under one of
the conventions in which the prefill is stored, or affects the next step.
"""

import copy
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npgpt2.core import Array
from npgpt2.crosscheck.bugs.kv_cache import list_cache_hypotheses
from npgpt2.crosscheck.bugs.padding import SEQ_LEN
from npgpt2.crosscheck.rewrites import Bug
from npgpt2.crosscheck.torch import Module, get_children, get_torch, iterate_tensors
from npgpt2.crosscheck.torch.attention_mask import check_attention_mask
from npgpt2.crosscheck.torch.calling import ModuleCaller, ModuleCallError
from npgpt2.crosscheck.torch.features import (
    FeatureResult,
    FeatureTester,
    ObservedOutput,
    UnknownConventionError,
)
from npgpt2.crosscheck.torch.prepare import HEAD_DIM_NAMES

DELIBERATE_ERRORS = AssertionError, NotImplementedError, ValueError
CACHE_ROLES = "cache", "use_cache", "start", "positions"  # kinds of argument that indicate a KV cache
FACTORY_NAMES = r"new|make|create|build|init|alloc|empty|from_config"  # prefixes of a cache class's methods
CACHE_METHOD_NAMES = rf"({FACTORY_NAMES}|set|enable|reset|clear)\w*_\w*caches?"
CACHE_FLAG = re.compile(r"_?((use|enable)_)?(kv_?)?cach(e|ing)(_enabled)?")  # an attribute that enables it


class _Schedule(NamedTuple):
    """A test case: how a sequence is split into consecutive calls of the module."""

    label: str
    lengths: tuple[int, ...]  # the number of tokens in each call
    batch_size: int = 1
    rejections: Any = DELIBERATE_ERRORS  # the exceptions that mean that the module does not support it


STEPS = _Schedule("single steps after a prefill", (4, 1, 1, 1), rejections=())
BATCH = _Schedule("a batch", STEPS.lengths, batch_size=2, rejections=Exception)  # a cache may hold only one
CHUNK = _Schedule("a chunk after a prefill", (3, 3, 1))


class _Convention(NamedTuple):
    """One way to call a module with a KV cache."""

    source: Any  # an empty cache, or what creates one: a callable, or the name of a method of the module
    name: str  # of the class or method that creates the cache, or ""
    is_per_layer: bool  # the cache is a list with one of those for each layer
    omits_start: bool = False  # no position is passed, although an argument takes one
    key: int | str | None = None  # of the cache in the result; None if it is updated in place
    takes_prefix: bool = False  # each call gets all tokens so far, and not only the new ones
    masks_new_tokens: bool = False  # a [B, T] mask omits the cached tokens, whose mask the cache keeps


class _Decoder:
    """Calls one copy of the module on consecutive chunks of tokens, and passes its KV cache on."""

    def __init__(self, tester: FeatureTester, convention: _Convention, batch_size: int = 1) -> None:
        self.tester, self.convention = tester, convention
        self.module = tester.trial.caller.copier.create_copy()
        for attributes in (vars(submodule) for submodule in self.module.modules()):
            attributes |= {x: True for x in attributes if attributes[x] is False and CACHE_FLAG.fullmatch(x)}
        layers = range(tester.variant.config.n_layer if convention.is_per_layer else 1)
        caches = [self._create_cache(convention.source, batch_size) for _ in layers]
        self.cache = caches if convention.is_per_layer else caches[0]

    def _create_cache(self, source: Any, batch_size: int) -> Any:
        """Return a copy of `source`, or call it with the module's sizes for the arguments that name them."""
        source = getattr(self.module, source) if isinstance(source, str) else source
        if not callable(source):
            return copy.deepcopy(source)
        config, copier = self.tester.variant.config, self.tester.trial.caller.copier
        values = {
            r"(max_)?(b|bsz?|batch\w*)": batch_size,
            HEAD_DIM_NAMES: config.head_dim,
            r"\w*heads?": config.n_head,
            r"\w*layers?|depth": config.n_layer,
            r"max_\w+|(seq|context|block|cache)_(len|length|size)|capacity|n_ctx": config.n_positions,
            r"n_embd|d_model|(hidden|embed\w*)_(size|dim)": config.n_embd,
            "config|cfg": getattr(self.module, "config", getattr(self.module, "cfg", None)),
            "device": copier.device,
            "dtype": copier.dtype,
        }
        with suppress(Exception):  # `source` is the user's code, and may raise anything
            names = inspect.signature(source).parameters
            pairs = itertools.product(names, reversed(values))  # so that the first pattern wins
            sizes = {name: values[pattern] for name, pattern in pairs if re.fullmatch(pattern, name, re.I)}
            if sizes or not names:  # or it is another kind of cache
                return source(**sizes)
        raise ModuleCallError(f"{source} cannot be called with the module's sizes")

    def feed(self, ids: Array, start: int, **padding: Any) -> ObservedOutput:
        """Call the module, update the cache, and return the output for the new tokens `ids[:, start:]`.

        `padding` is empty, or has the `mask` and `position_ids` of the whole sequence.
        """
        torch, config, end = get_torch(), self.tester.variant.config, ids.shape[1]
        first = 0 if self.convention.takes_prefix else start
        values = {"cache": self.cache, "use_cache": True}
        values |= {} if self.convention.omits_start else {"start": start}
        if padding:
            mask, first_key = padding["mask"][..., :end], first if self.convention.masks_new_tokens else 0
            values["mask"] = (mask[:, first_key:] if mask.ndim == 2 else mask[:, :, first:end]).contiguous()
            values["position_ids"] = padding["position_ids"][:, first:end].contiguous()
        self.result = self.tester.trial.caller.infer(ids[:, first:], self.module, **values)
        past, self.cache = self.cache, get_children(self.result).get(self.convention.key, self.cache)
        new_size = 2 * config.n_layer * ids[:, start:].size * config.n_embd
        if torch.is_tensor(past) and torch.is_tensor(self.cache) and self.cache.numel() == new_size:
            self.cache = torch.cat([past, self.cache], dim=-2)  # as in OpenAI's code, the caller appends
        return ObservedOutput(
            *(x[:, start - first :] for x in self.tester.observe(self.result, ids[:, first:]))
        )

    def count_state_elements(self) -> int:
        """Return the number of tensor elements in the cache and in the module."""
        return sum(x.numel() for x in iterate_tensors([self.cache, self.module]))


def has_cache_attribute(caller: ModuleCaller) -> bool:
    """Return whether the module may keep a KV cache that the signature of `forward` does not show."""
    names = (name for module in caller.copier.module.modules() for name in dir(module))
    return caller.forward is None and any(re.search("cach(e|ing)|past", name) for name in names)


def check_kv_cache(tester: FeatureTester) -> FeatureResult:
    """Compare decoding through the module's KV cache with the reference."""
    failures, reasons, wrong_names = [], [], dict[str, None]()
    for convention in _list_conventions(tester):
        # Whole prefixes overflow the context of a module that expects only new tokens.
        steps = STEPS._replace(rejections=Exception) if convention.takes_prefix else STEPS
        try:
            if not _uses_cache(tester, convention):
                continue
            result = _check_schedule(tester, convention, steps)
        except ModuleCallError as error:
            reasons += [str(error)] if convention.source is None and not convention.is_per_layer else []
            reasons += [f"after {convention.name}(), {error}"] if convention.name and error.__cause__ else []
            continue
        if result.passed:  # another class may differ on purpose, as a quantized cache does
            result = _check_other_schedules(tester, convention, result)
            others = (f" It mismatches with {x}()." for x in wrong_names if x != convention.name)
            return result._replace(note=result.note + "".join(others))
        wrong_names |= {convention.name: None} if callable(convention.source) else {}
        bug_count = len(result.hypotheses[0]) if result.hypotheses else np.inf
        failures.append(((convention.omits_start, bug_count), result))
    if not failures:
        default = "no way to create its cache and pass it on was found. Import its class, or use forward="
        raise UnknownConventionError(reasons[0] if reasons else default)
    return min(failures, key=lambda pair: pair[0])[1]


def _list_conventions(tester: FeatureTester) -> Iterator[_Convention]:
    """Yield the conventions to try. It runs prefills to find which return values could be the cache."""
    torch, caller = get_torch(), tester.trial.caller
    copier, takes_cache = caller.copier, bool(caller.get_names("cache"))
    module = getattr(copier.module, "_orig_mod", copier.module)  # as before torch.compile
    sources: list[Any] = [None, *(name for name in dir(module) if re.fullmatch(CACHE_METHOD_NAMES, name))]
    if takes_cache:
        sources += [*_find_cache_factories(module), {}, [], torch.empty(2, 0).to(copier.device, copier.dtype)]
    layouts = [False, True] if takes_cache else [False]
    omissions = [False, True] if caller.get_names("start", "positions") else [False]
    for omits_start, source, is_per_layer in itertools.product(omissions, sources, layouts):
        name = source if isinstance(source, str) else getattr(source, "__name__", "")
        convention, keys = _Convention(source, name, is_per_layer, omits_start), []
        with suppress(ModuleCallError):  # `check_kv_cache` gets the same error, and reports it
            decoder = _Decoder(tester, convention)
            decoder.feed(tester.sample_ids(1, STEPS.lengths[0]), 0)
            parts = get_children(decoder.result).items() if takes_cache else ()
            keys = [key for key, x in parts if x is not None and not (torch.is_tensor(x) and x.ndim < 4)]
        for takes_prefix, key in itertools.product([False, True], [*keys, None]):
            yield convention._replace(key=key, takes_prefix=takes_prefix)


def _find_cache_factories(module: Module) -> list[Callable[..., Any]]:
    """Return the cache classes in the imported files of `module`'s project, then their factory methods."""
    namespace = getattr(inspect.unwrap(module.forward), "__globals__", {})
    namespaces = [namespace]
    if file := namespace.get("__file__"):
        parents = Path(file).parents[: namespace["__name__"].count(".") + 1]  # up to its entry of sys.path
        root = next((x for x in reversed(parents) if not x.name.endswith("-packages")), file)
        pattern = rf"{re.escape(str(root))}[/\\](?!.*-packages)"  # but no virtual environment below it
        imported = map(get_children, list(sys.modules.values()))
        namespaces += [each for each in imported if re.match(pattern, str(each.get("__file__")))]
    values = (x for each in namespaces for x in each.values() if isinstance(x, type))
    classes = [x for x in dict.fromkeys(values) if "cache" in x.__name__.lower()]
    members = (getattr(x, name) for x in classes for name in vars(x) if re.match(FACTORY_NAMES, name))
    return [*classes, *filter(inspect.isroutine, members)]


def _uses_cache(tester: FeatureTester, convention: _Convention) -> bool:
    """Return whether, under `convention`, the module stores the prefill or the next step depends on it."""
    config, length, decoder = tester.variant.config, STEPS.lengths[0], _Decoder(tester, convention)
    ids, empty_size = tester.sample_ids(1, length + 1), decoder.count_state_elements()
    decoder.feed(ids[:, :length], 0)
    kv_size = 2 * config.n_layer * length * config.n_embd
    is_stored = decoder.count_state_elements() - empty_size >= kv_size and not convention.takes_prefix
    is_stored &= bool(tester.trial.caller.get_names(*CACHE_ROLES))  # else it may only store activations
    try:
        step = decoder.feed(ids, length)
    except ModuleCallError as error:  # it may be asking for an argument that was not passed
        if not is_stored or isinstance(error.__cause__, DELIBERATE_ERRORS) or "NoneType" in str(error):
            raise
        return True

    def gives_same_step(prefill_ids: Array, step_ids: Array) -> bool:
        other = _Decoder(tester, convention)
        other.feed(prefill_ids[:, :length], 0)
        return np.array_equal(other.feed(step_ids, length).output, step.output, equal_nan=True)

    other_ids = np.concatenate([ids[:, 1:], ids[:, -1:]], axis=1)  # another prefill, and the same new token
    with suppress(ModuleCallError):
        if gives_same_step(other_ids, ids):
            # Unless it returns its cache, an unknown argument may be what makes it read the cache.
            return is_stored and (convention.key is not None or not tester.trial.caller.get_names(""))
        if convention.takes_prefix:  # then the cached ids must not be read again
            return gives_same_step(ids, other_ids)
    return True


def _decode_tokens(
    tester: FeatureTester, convention: _Convention, lengths: Sequence[int], ids: Array, **padding: Any
) -> ObservedOutput:
    """Feed `ids` to a new copy of the module in calls of `lengths` tokens, and concatenate the outputs."""
    decoder, bounds = _Decoder(tester, convention, len(ids)), [0, *itertools.accumulate(lengths)]
    observations = [decoder.feed(ids[:, :end], start, **padding) for start, end in itertools.pairwise(bounds)]
    return ObservedOutput(*(np.concatenate(parts, axis=1) for parts in zip(*observations, strict=True)))


def _check_schedule(tester: FeatureTester, convention: _Convention, schedule: _Schedule) -> FeatureResult:
    """Compare decoding by `schedule` with the reference. Raise ModuleCallError if it is unsupported."""
    label, lengths, batch_size, rejections = schedule
    note = f"Its KV cache is wrong for {label}, in calls of {', '.join(map(str, lengths))} tokens."
    try:
        observation = _decode_tokens(tester, convention, lengths, tester.sample_ids(batch_size, sum(lengths)))
    except ModuleCallError as error:
        if isinstance(error.__cause__, rejections):
            raise
        message = f"With a KV cache, it fails for {label}: {str(error).rstrip('. ')}."
        return FeatureResult.from_bug(Bug("exception", "", message), note)
    if (comparison := tester.compare(observation)).passed or sum(lengths) != SEQ_LEN:
        return FeatureResult(comparison, note)
    hypotheses = list_cache_hypotheses(tester.variant.config, lengths)
    return FeatureResult(comparison, note, tester.diagnose(observation, hypotheses))


def _check_padding(tester: FeatureTester, convention: _Convention) -> FeatureResult:
    """Compare decoding a padded batch with the reference. Raise if the mask is wrong even without a cache."""
    if not check_attention_mask(tester).passed:
        raise UnknownConventionError("its mask is wrong without a cache")
    decode = partial(_decode_tokens, tester, convention, STEPS.lengths)
    try:
        result = check_attention_mask(tester, decode, STEPS.lengths[0])
    except ModuleCallError:
        decode = partial(_decode_tokens, tester, convention._replace(masks_new_tokens=True), STEPS.lengths)
        result = check_attention_mask(tester, decode, STEPS.lengths[0])
    return result._replace(note="Its KV cache is wrong for steps with padding.")


def _check_other_schedules(
    tester: FeatureTester, convention: _Convention, steps_result: FeatureResult
) -> FeatureResult:
    """Test a batch, a chunk, a long sequence and padding. Return the first failure, or `steps_result`."""
    long = _Schedule(f"steps up to {tester.max_length} tokens", (tester.max_length - 2, 1, 1))
    schedules = (BATCH, long) if convention.takes_prefix else (BATCH, CHUNK, long)
    checks: dict[str, Callable[..., FeatureResult]]
    checks = {each.label: partial(_check_schedule, schedule=each) for each in schedules}
    if tester.trial.caller.get_names("mask"):
        checks["steps with padding"] = _check_padding
    tested, remarks = [STEPS.label], ["Each step was given the whole prefix."] * convention.takes_prefix
    remarks += ["No position was passed."] * convention.omits_start
    if convention.name:
        remarks.append(f"The cache came from {convention.name}().")
    for label, check in checks.items():
        try:
            if not (result := check(tester, convention)).passed:
                return result
            tested.append(label)
        except (ModuleCallError, UnknownConventionError) as error:
            verb = "rejects" if isinstance(error, ModuleCallError) else "was not tested on"
            remarks.append(f"It {verb} {label}: {str(error).rstrip('. ')}.")
    note = " ".join([f"Its KV cache is correct for {'; '.join(tested)}.", *remarks])
    return steps_result._replace(note=note)
