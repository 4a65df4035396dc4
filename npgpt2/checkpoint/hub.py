"""Read the files of a Hugging Face Hub repository, through the cache that transformers uses.

Each successful read stores the commit's file list there, so that the next one needs no request. The Hub
client is imported on first use, since that is slow and reads the HF_* environment variables.
"""

import importlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from npgpt2.config import PRESETS
from npgpt2.errors import CheckpointError, Error, InputError
from npgpt2.files import PathLike, write_atomically

T = TypeVar("T")
REVISION = re.compile(r"(?!.*\.\.)\w[\w./+@-]{0,200}")
PRESET_IDS = {name: f"{'distilbert' if 'distil' in name else 'openai-community'}/{name}" for name in PRESETS}
TIMEOUT_SECONDS = 10
FILE_LISTS = ".npgpt2"  # in a repository's cache: REVISION/COMMIT.json
# The Hub client's exceptions, by name: its HTTP library and their base classes vary by version.
UNREACHABLE_ERRORS = ("OfflineModeIsEnabled", "ConnectError", "ConnectTimeout", "ProxyError")
ERROR_MESSAGES = {
    "GatedRepoError": "the repository is gated: request access on the Hub, then run `hf auth login`",
    "RevisionNotFoundError": "the Hub has no revision {revision!r} of this model",
    "RepositoryNotFoundError": "there is no such file or directory, and no such model on the Hub "
    "(a private one needs `hf auth login`)",
    "OfflineModeIsEnabled": "revision {revision!r} is not fully cached, and HF_HUB_OFFLINE is set",
}


class _FetchError(Exception):
    """A Hub file exists, but cannot be fetched. Not an `Error`, which callers may treat as an absent file."""


@dataclass(frozen=True)
class Snapshot:
    """The files of one commit of the repository `name`."""

    name: str
    commit: str
    file_names: list[str]  # including those in subdirectories
    can_download: bool = False
    selected_file = None  # a `LocalSource` can select one file, but a snapshot cannot

    @property
    def path(self) -> Path:
        """The directory of the cached files."""
        return _get_cache_directory(self.name) / "snapshots" / self.commit

    def find(self, *names: str) -> Path | None:
        """Return the local path of the first of `names` in this commit, downloading it if necessary."""
        name = next((name for name in names if name in self.file_names), None)
        if name is None or (self.path / name).is_file():
            return None if name is None else self.path / name
        if not self.can_download:
            raise _FetchError(f"{name} is not cached")
        try:
            client = importlib.import_module("huggingface_hub")
            return Path(client.hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:
            raise _FetchError(_describe_error(error, self.commit)) from error

    def list_files(self) -> list[str]:
        """Return the names of the top-level files."""
        return sorted(name for name in self.file_names if "/" not in name)


def read_repository(name: str, revision: str, read: Callable[[Snapshot], T]) -> T:
    """Return `read(snapshot)` for `revision` of the repository `name`.

    The cached commit is used if it has every file that `read` needs. Otherwise the Hub resolves `revision`.
    """
    if not isinstance(revision, str) or not REVISION.fullmatch(revision):
        raise InputError(f"revision must be a branch, a tag or a commit, got {revision!r}")
    name = _select_alias(name)
    cache = _get_cache_directory(name)
    reference = cache / "refs" / revision
    commit = reference.read_text("ascii", "replace").strip() if reference.is_file() else revision

    snapshot = next(_list_recorded_snapshots(name, f"**/{commit}.json"), None)
    if snapshot:
        with suppress(_FetchError):
            return read(snapshot)
    try:  # one attempt: a download would retry for 20 seconds with no network
        client = importlib.import_module("huggingface_hub")
        info = client.HfApi().model_info(name, revision=revision, timeout=TIMEOUT_SECONDS)
    except Exception as error:
        fallbacks = list(_list_recorded_snapshots(name, f"{revision}/*.json"))
        if not snapshot and type(error).__name__ in UNREACHABLE_ERRORS:
            fallbacks[:0] = _scan_snapshot(name, commit)  # as transformers does offline
        message = f"{name}: {_describe_error(error, revision)}"
        for fallback in fallbacks:
            try:
                return read(fallback)
            except (_FetchError, Error) as cache_error:
                message += f"; cached commit {fallback.commit:.7}: {cache_error}"
        if commits := _list_cached_commits(name):
            message += f"; to load cached weights, set HF_HUB_OFFLINE=1 and pass revision= one of {commits}"
        raise CheckpointError(message) from error

    snapshot = Snapshot(name, str(info.sha), [file.rfilename for file in info.siblings or ()], True)
    try:
        result = read(snapshot)
    except _FetchError as error:
        raise CheckpointError(f"{name}: {error}") from error.__cause__
    _write_cache_file(cache / FILE_LISTS / revision / f"{info.sha}.json", json.dumps(snapshot.file_names))
    if revision != info.sha and snapshot.path.is_dir():
        _write_cache_file(reference, snapshot.commit)
    return result


def is_in_hub_cache(path: PathLike) -> bool:
    """Return whether `path` resolves to a file or directory of a cached repository."""
    return os.path.realpath(path).startswith(str(_get_cache_root().resolve() / "models--"))


def _get_cache_root() -> Path:
    return Path(importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE)


def _select_alias(name: str) -> str:
    """Return the Hub id for `name`. If it has two (gpt2 and openai-community/gpt2), prefer a cached one."""
    aliases = next(([full, short] for short, full in PRESET_IDS.items() if name in (full, short)), [name])
    return max(aliases, key=lambda id: (any(_list_cached_commits(id)), _get_cache_directory(id).is_dir()))


def _get_cache_directory(name: str) -> Path:
    return _get_cache_root() / "--".join(["models", *name.split("/")])


def _list_recorded_snapshots(name: str, pattern: str) -> Iterator[Snapshot]:
    """Yield the snapshots whose stored file lists match the glob `pattern`, newest first."""
    paths = (_get_cache_directory(name) / FILE_LISTS).glob(pattern)
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns):
        with suppress(OSError, ValueError):
            yield Snapshot(name, path.stem, json.loads(path.read_bytes()))


def _scan_snapshot(name: str, commit: str) -> Iterator[Snapshot]:
    """Yield one snapshot that lists only the cached files of `commit`, or nothing if it has none."""
    directory = _get_cache_directory(name) / "snapshots" / commit
    if paths := list(filter(Path.is_file, directory.rglob("*"))):
        yield Snapshot(name, commit, [path.relative_to(directory).as_posix() for path in paths])


def _write_cache_file(path: Path, text: str) -> None:
    with suppress(OSError):  # the cache may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary:
            temporary.write_text(text, "ascii")


def _describe_error(error: Exception, revision: str) -> str:
    if template := ERROR_MESSAGES.get(type(error).__name__):
        return template.format(revision=revision)
    detail = str(error).strip().partition("\n")[0]
    return f"fetching it from the Hub failed ({type(error).__name__}: {detail}): check the network"


def _list_cached_commits(name: str) -> list[str]:
    """Return the commits of the repository `name` that have weights in the cache."""
    return sorted({path.parent.name for path in _get_cache_directory(name).glob("snapshots/*/*.safetensors")})
