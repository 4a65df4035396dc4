"""Resolve a model's name to its source: a local directory, a file in one, or a Hub repository."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from npgpt2.checkpoint.hub import Snapshot, read_repository
from npgpt2.errors import CheckpointError, Error, InputError, ResourceError
from npgpt2.files import PathLike, parse_json, recover_commit

T = TypeVar("T")

CONFIG_NAME, GENERATION_NAME = "config.json", "generation_config.json"
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
MAX_TEXT_FILE_BYTES = 100_000_000
REPOSITORY_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class LocalSource:
    """The files of a local directory. If `path` is a file, it is the `selected_file` of its directory."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path if path.is_dir() else path.parent
        self.selected_file = None if path.is_dir() else path

    def find(self, *names: str) -> Path | None:
        """Return the path of the first of `names` that exists."""
        return next((self.path / name for name in names if (self.path / name).is_file()), None)

    def list_files(self) -> list[str]:
        """Return the names of the top-level files."""
        with add_error_context(self.path):
            return sorted(path.name for path in self.path.iterdir() if path.is_file())


Source: TypeAlias = LocalSource | Snapshot


def read_source(name: PathLike, revision: str | None, read: Callable[[Source], T]) -> T:
    """Return `read(source)` for the path or Hub id `name`, with every file from one version of the model."""
    if not isinstance(name, str | os.PathLike) or name == "":
        raise InputError(f"name must be a Hub id, a directory or a file, not {name!r:.60}")
    if path := find_local_path(name):
        if revision is not None:
            raise InputError(f"{name} is a local path, which has no revision, got revision={revision!r}")
        if not path.is_dir() and not path.is_file():
            raise InputError(f"{name} is neither a directory nor a regular file")
        source = LocalSource(path)
        version = _get_save_version(source.path)
        try:
            return read(source)
        finally:  # also if `read` raised: a save may have removed a file that it had found
            if _get_save_version(source.path) != version:
                raise CheckpointError(f"{name} changed while it was being read: load it again")
    is_file_name = str(name).endswith((".safetensors", ".json", *PICKLE_SUFFIXES))
    if isinstance(name, str) and REPOSITORY_ID.fullmatch(name) and not is_file_name:
        return read_repository(name, "main" if revision is None else revision, read)
    raise CheckpointError(f"{name}: there is no such file or directory")


def find_local_path(name: object) -> Path | None:
    """Return `name` as a path with "~" expanded, if it exists."""
    if not isinstance(name, str | os.PathLike):
        return None
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown user or too long a name)
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110


def _get_save_version(directory: Path) -> tuple[int, int] | None:
    """Return a value that changes with every save into `directory`.

    It first awaits a save that is moving its files there (a commit), or completes one that was interrupted.
    """
    with add_error_context(directory):
        recover_commit(directory)
        status = (directory / CONFIG_NAME).stat() if (directory / CONFIG_NAME).exists() else None
        recover_commit(directory)  # in case a commit has begun, and has moved only its config
    return (status.st_ino, status.st_mtime_ns) if status else None


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Re-raise an `Error`, OSError or MemoryError as an `Error` whose message starts with `context`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{context}: {error.strerror or error}") from error
    except MemoryError as error:
        raise ResourceError(f"{context}: out of memory") from error
    except Error as error:
        raise type(error)(f"{context}: {error}") from error.__cause__


def read_bytes(path: Path, size: int = -1) -> bytes:
    """Return the first `size` bytes of `path`, or by default all of a config or tokenizer file."""
    with add_error_context(path), path.open("rb") as file:
        if size < 0 and path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise InputError(f"expected a text file of at most {MAX_TEXT_FILE_BYTES:,} bytes")
        content = file.read(size)
        if content.startswith(b"version https://git-lfs"):
            raise CheckpointError("this is a Git LFS pointer, not the file itself: run `git lfs pull`")
        return content


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file `path`."""
    return parse_json(path, read_bytes(path))
