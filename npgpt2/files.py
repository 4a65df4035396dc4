"""Parsing text files, and writing files atomically.

New files are written to a hidden staging directory. A single file is then renamed into place. Several files
are committed together by renaming their directory to COMMITTED. The writer then moves them into place; if it
is killed first, the next reader or writer does so.
"""

import io
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from npgpt2.errors import InputError

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

PathLike: TypeAlias = str | os.PathLike[str]
Chunks: TypeAlias = Iterable[bytes | memoryview]  # a file's content, streamed

STAGING_PREFIX = ".npgpt2-"
COMMITTED = f"{STAGING_PREFIX}committed"
REMOVALS = f"{STAGING_PREFIX}removals"  # a file in COMMITTED that lists the old files to delete
COMMIT_TIMEOUT_SECONDS = 2  # on a system without locks, a commit that takes longer was abandoned


def decode_file(name: object, content: bytes) -> str:
    """Return the UTF-8 `content` of the file `name` as text, with universal newlines and no BOM."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: this is not UTF-8 text: save it as UTF-8") from error


def parse_json(name: object, content: bytes) -> dict[str, Any]:
    """Return the JSON object in `content`, the bytes of the file `name`."""
    text = decode_file(name, content)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: this is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise InputError(f"{name}: expected a JSON object, got {type(value).__name__}")
    return value


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file's path, and rename that file to `path` if the `with` block succeeds.

    If `path` is a pipe or a device, yield `path` itself.
    """
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        cause = "it is a directory" if target.is_dir() else "there is no such directory"
        raise InputError(f"cannot write {path}: {cause}")
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device is written directly
        yield Path(path)
        return
    with _create_staging_directory(target.parent, target.name) as staging:
        temporary = staging / target.name
        temporary.touch()
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        yield temporary
        temporary.replace(target)


def is_empty_directory(directory: Path) -> bool:
    """Complete any pending commit. Return whether `directory` is absent, or has only staging directories."""
    if not directory.is_dir():
        return not directory.exists()
    recover_commit(directory)
    return all(path.name.startswith(STAGING_PREFIX) for path in directory.iterdir())


def check_empty_directory(directory: Path) -> list[str]:
    """Raise unless `directory` is absent or empty. Return [], since there are no files to delete."""
    if not is_empty_directory(directory):
        raise InputError(f"{directory} exists, and is not an empty directory")
    return []


def write_directory(
    directory: Path,
    files: Mapping[str, bytes | Chunks],
    check_directory: Callable[[Path], Iterable[str]] = check_empty_directory,
) -> None:
    """Write `files`, the content for each relative path, into `directory`: all of them or none.

    `check_directory` raises if the directory's present files must not be replaced, and returns the names of
    those to delete. It runs before the files are staged, and again as they are committed.
    """
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with _lock_commit(directory):
            check_directory(directory)
            old_modes = {name: _check_replaceable(directory / name) for name in files}
        with _create_staging_directory(directory) as staging:
            for name, content in files.items():
                _stage_file(staging / "new" / name, content, old_modes[name])
            with _lock_commit(directory):
                _commit_files(staging, directory, set(check_directory(directory)) - files.keys())
    except BaseException:
        if is_new:
            with suppress(OSError):
                directory.rmdir()
        raise


def recover_commit(directory: Path) -> None:
    """Wait for a commit in progress in `directory`, or complete one whose writer was killed."""
    if os.path.lexists(directory / COMMITTED):
        with _lock_commit(directory):
            pass


def _check_replaceable(path: Path) -> int | None:
    """Raise if `path` cannot be replaced. Return its permissions, if it is a regular file."""
    if path.is_dir():
        raise InputError(f"{path} is a directory")
    if not path.is_file() or path.is_symlink():
        return None
    path.replace(path)  # a no-op, which fails on Windows if the file is open
    return path.stat().st_mode & 0o7777


def _stage_file(path: Path, content: bytes | Chunks, old_mode: int | None) -> None:
    """Write `content` to `path`. `old_mode` is the permissions of the file that it will replace, if any."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if old_mode is not None:
            path.chmod(old_mode)
        file.writelines([content] if isinstance(content, bytes) else content)
        if old_mode is not None:  # a power failure must not lose both versions
            file.flush()
            os.fsync(file.fileno())


def _commit_files(staging: Path, directory: Path, removals: set[str]) -> None:
    """Move the staged files into `directory` and `removals` out of it. Roll back if a rename fails."""
    new, committed = staging / "new", directory / COMMITTED
    names = [path.name for path in new.iterdir()]
    (new / REMOVALS).write_text("\n".join(removals), "utf-8")
    old_paths = [directory / name for name in (*names, *removals) if os.path.lexists(directory / name)]
    moves = [(new, committed)]
    moves += [(path, staging / f"old-{path.name}") for path in old_paths]
    moves += [(committed / name, directory / name) for name in names]
    completed_moves = []
    try:
        for source, target in moves:
            source.replace(target)
            completed_moves.append((source, target))
    except OSError:
        for source, target in reversed(completed_moves):
            target.rename(source)
        raise
    finally:
        _complete_commit(directory)


@contextmanager
def _lock_commit(directory: Path) -> Iterator[None]:
    """Lock `directory` against other commits, and complete any that was abandoned."""
    with _lock_directory(directory) as is_locked:
        deadline = time.monotonic() + COMMIT_TIMEOUT_SECONDS
        while not is_locked and (directory / COMMITTED).is_dir() and time.monotonic() < deadline:
            time.sleep(0.01)
        _complete_commit(directory)
        yield


def _complete_commit(directory: Path) -> None:
    """Apply whatever remains of the commit in `directory`. This is idempotent."""
    committed = directory / COMMITTED
    if committed.is_symlink() or not committed.is_dir():
        return
    with suppress(FileNotFoundError):
        for name in (committed / REMOVALS).read_text("utf-8", "replace").splitlines():
            if (old := directory / Path(name).name).is_file():
                old.unlink()
        (committed / REMOVALS).unlink()
    for path in list(committed.iterdir()):
        path.replace(directory / path.name)
    committed.rmdir()


@contextmanager
def _create_staging_directory(directory: Path, file_name: str = "") -> Iterator[Path]:
    """Yield a locked temporary subdirectory, after deleting abandoned ones for the same `file_name`."""
    prefix = f"{STAGING_PREFIX}{zlib.crc32(os.fsencode(file_name)):08x}-"
    staging = directory / f"{prefix}{os.urandom(4).hex()}"
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        with _lock_directory(directory):  # so that no writer sees another's before it is locked
            for other in directory.glob(f"{prefix}*"):
                with _lock_directory(other, blocking=False) as is_stale:
                    if is_stale:
                        shutil.rmtree(other, ignore_errors=True)
            try:
                staging.mkdir()
            except OSError as error:  # report the path that the user gave
                raise OSError(error.errno, error.strerror, str(directory / file_name)) from error
            stack.enter_context(_lock_directory(staging))
        yield staging


@contextmanager
def _lock_directory(directory: Path, blocking: bool = True) -> Iterator[bool]:
    """Hold an exclusive lock on `directory` where the system supports it. Yield whether it is held."""
    is_locked = False
    with ExitStack() as stack:
        if fcntl:
            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # even if a forked child shares it
                is_locked = True
        yield is_locked
