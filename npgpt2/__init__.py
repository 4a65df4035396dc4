"""GPT-2 in pure NumPy. Start reading at `npgpt2.core`; start using at `from_pretrained`."""

__version__ = "0.3.0"

TYPE_CHECKING: bool = False  # typing is slow to import; editors need the annotation

# Each name is imported on first use, so that the command is ready for Ctrl-C before NumPy loads.
_NAMES = {
    "config": ("Config",),
    "core.cache": ("Cache",),
    "core.context": ("Ops",),
    "crosscheck.api": ("check", "dump"),
    "crosscheck.kit": ("kit",),
    "crosscheck.probes.check": ("check_function",),
    "crosscheck.report": ("Report",),
    "crosscheck.tokenizer.check": ("TokenizerReport",),
    "crosscheck.torch.check": ("check_module",),
    "errors": ("CheckpointError", "Error", "InputError", "NumericalError", "ResourceError"),
    "exporting": ("export",),
    "functional": ("backward", "cross_entropy", "forward"),
    "generation.sequence": ("Generation",),
    "generation.generate": ("Stream",),
    "loading": ("from_config", "from_pretrained"),
    "model": ("Model", "Prediction"),
    "runtime.hooks": ("dropout",),
    "scoring.score": ("Perplexity", "Score"),
    "scoring.surprisal": ("Word",),
    "tokenizer": ("Tokenizer",),
    "training.adamw": ("AdamW",),
    "training.gradients": ("Gradients",),
}

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from npgpt2.config import Config as Config
    from npgpt2.core.cache import Cache as Cache
    from npgpt2.core.context import Ops as Ops
    from npgpt2.crosscheck.api import check as check
    from npgpt2.crosscheck.api import dump as dump
    from npgpt2.crosscheck.kit import kit as kit
    from npgpt2.crosscheck.probes.check import check_function as check_function
    from npgpt2.crosscheck.report import Report as Report
    from npgpt2.crosscheck.tokenizer.check import TokenizerReport as TokenizerReport
    from npgpt2.crosscheck.torch.check import check_module as check_module
    from npgpt2.errors import CheckpointError as CheckpointError
    from npgpt2.errors import Error as Error
    from npgpt2.errors import InputError as InputError
    from npgpt2.errors import NumericalError as NumericalError
    from npgpt2.errors import ResourceError as ResourceError
    from npgpt2.exporting import export as export
    from npgpt2.functional import backward as backward
    from npgpt2.functional import cross_entropy as cross_entropy
    from npgpt2.functional import forward as forward
    from npgpt2.generation.generate import Stream as Stream
    from npgpt2.generation.sequence import Generation as Generation
    from npgpt2.loading import from_config as from_config
    from npgpt2.loading import from_pretrained as from_pretrained
    from npgpt2.model import Model as Model
    from npgpt2.model import Prediction as Prediction
    from npgpt2.runtime.hooks import dropout as dropout
    from npgpt2.scoring.score import Perplexity as Perplexity
    from npgpt2.scoring.score import Score as Score
    from npgpt2.scoring.surprisal import Word as Word
    from npgpt2.tokenizer import Tokenizer as Tokenizer
    from npgpt2.training.adamw import AdamW as AdamW
    from npgpt2.training.gradients import Gradients as Gradients
else:
    _MODULES = {name: module for module, names in _NAMES.items() for name in names}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        from importlib import import_module, util

        if name in _MODULES:
            globals()[name] = getattr(import_module(f"npgpt2.{_MODULES[name]}"), name)
            return globals()[name]
        if name.isidentifier() and not name.startswith("_") and util.find_spec(f"npgpt2.{name}"):
            return import_module(f"npgpt2.{name}")
        raise AttributeError(f"module 'npgpt2' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
