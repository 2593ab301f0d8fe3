"""The rule for every result that a command or a node writes.

- An input is never overwritten or moved.
- A file that the user names replaces only an earlier result of its own kind.
- An earlier run's directory, or a file with a fixed name inside one, is renamed with a number.
- An output has one writer at a time.

The `claim_*` context managers apply the rule before the work starts, and hold the lock until
the block ends.
"""

import fcntl
import hashlib
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ce_core.errors import InputError
from ce_core.files import (
    PARTIAL_FILE_PATTERN,
    attach_path_to_errors,
    make_absolute,
    write_atomically,
)
from ce_core.output_kinds import OutputKind

Inputs = Iterable[Path | None]
"""The files and directories that a command reads. None stands for an option that is not set."""

_RUN_MARKER = ".cloud_edge_run"
_FILE_SUFFIXES = frozenset(
    {".safetensors", ".onnx", ".pt", ".pth", ".json", ".geojson", ".kml", ".kmz", ".gpkg", ".shp"}
    | {".csv", ".txt", ".xlsx", ".html", ".pdf", ".yaml", ".xml", ".zip", ".mcap", ".db3"}
    | {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".mp4"}
)


def check_output_files(paths: Iterable[Path], kind: OutputKind, inputs: Inputs = ()) -> None:
    """Raise `InputError` unless a file of `kind` may be written to each path. Writes nothing."""
    input_ids = {_get_file_id(path) for path in inputs if path and path.exists()}
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path}: is a directory; expected a file name")
        if path.exists():
            if _get_file_id(path) in input_ids:
                raise InputError(f"{path}: is an input of this command, and would be overwritten")
            if not path.is_file():
                raise InputError(f"{path}: is not a regular file")
            if path.stat().st_size and not kind.matches_file(path):
                raise InputError(
                    f"{path}: is not {kind.description}, and would be overwritten; "
                    "choose another output path, or remove the file"
                )
        if path.suffix.lower() not in ("", *kind.suffixes):
            supported = " or ".join(kind.suffixes)
            raise InputError(f"{path}: extension {path.suffix} is not supported; use {supported}")
        _check_directory_writable(path.parent)


@contextmanager
def claim_output_file(path: Path, kind: OutputKind, inputs: Inputs = ()) -> Iterator[None]:
    check_output_files([path], kind, inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock_entry(path.parent, path.name, f"{path}: another run is writing this file"):
        yield


@contextmanager
def claim_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if it is missing, and lock it. Existing contents are preserved."""
    if directory.suffix.lower() in _FILE_SUFFIXES and not directory.exists():
        raise InputError(
            f"{directory}: extension {directory.suffix} is not supported; the output is a directory"
        )
    with _lock_directory(directory, fcntl.LOCK_EX):
        yield


@contextmanager
def claim_empty_directory(directory: Path) -> Iterator[None]:
    with claim_output_directory(directory):
        if not _is_empty(directory):
            raise InputError(f"{directory}: the directory is not empty")
        yield


@contextmanager
def claim_run_directory(
    directory: Path, inputs: Inputs = (), report_callback: Callable[[str], None] = lambda _: None
) -> Iterator[None]:
    """Provide an empty directory, since an earlier run's patches would change the results.

    An earlier run is renamed, and its new path is reported. No other directory is renamed.
    """
    with ExitStack() as stack:
        stack.enter_context(claim_output_directory(directory))
        resolved = directory.resolve()
        if not _is_empty(resolved):
            if not (resolved / _RUN_MARKER).exists():
                raise InputError(f"{directory}: is not empty, and holds no earlier run")
            if Path.cwd().is_relative_to(resolved):
                raise InputError(f"{resolved}: contains the working directory; cannot rename it")
            earlier_run = rotate_outputs([resolved], inputs)[resolved]
            report_callback(f"the earlier run is now in {earlier_run}")
            # The lock follows the renamed directory, so the new one needs its own.
            with stack.pop_all():
                stack.enter_context(_lock_directory(resolved, fcntl.LOCK_EX))
        write_atomically(resolved / _RUN_MARKER, b"")
        yield


@contextmanager
def claim_fleet_directory(directory: Path, node_paths: Iterable[str]) -> Iterator[None]:
    """Lock a fleet's output directory for the nodes with these paths, such as `north/detector`.

    Other nodes of the fleet may be started separately and share it. Existing contents are
    preserved, since the nodes resume from their stored patches.
    """
    with ExitStack() as stack:
        stack.enter_context(_lock_directory(directory, fcntl.LOCK_SH))
        for node_path in node_paths:
            message = f"{directory}: another run is using this directory for node {node_path}"
            stack.enter_context(_lock_entry(directory, node_path, message))
        yield


def check_inputs_outside(outputs: Collection[Path], inputs: Inputs) -> None:
    """Raise `InputError` if moving or deleting `outputs` would affect an input."""
    roots = {variant for output in outputs for variant in (make_absolute(output), output.resolve())}
    for path in filter(None, inputs):
        for variant in (make_absolute(path), path.resolve()):
            for root in roots.intersection([variant, *variant.parents]):
                raise InputError(f"{path}: is an input, and would be overwritten or moved: {root}")


def rotate_outputs(paths: Collection[Path], inputs: Inputs = ()) -> dict[Path, Path]:
    """Rename those of `paths` that exist, all with the same number: a.html becomes a.1.html.

    Returns a mapping from each old path to its new path.
    """
    check_inputs_outside(paths, inputs)
    for number in itertools.count(1):
        renamed = {path: _add_number(path, number) for path in paths}
        if not any(new in paths or os.path.lexists(new) for new in renamed.values()):
            break
    return {old: old.rename(new) for old, new in renamed.items() if os.path.lexists(old)}


def rotate_output(path: Path) -> Path | None:
    return rotate_outputs([path]).get(path)


def _add_number(path: Path, number: int) -> Path:
    stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
    return path.with_name(f"{stem}.{number}{suffix}")


def _get_file_id(file: Path | int) -> tuple[int, int]:
    status = os.stat(file)  # noqa: PTH116
    return status.st_dev, status.st_ino


def _is_empty(directory: Path) -> bool:
    return all(path.match(PARTIAL_FILE_PATTERN) for path in directory.iterdir())


def _check_directory_writable(directory: Path) -> None:
    """If `directory` does not exist yet, check its nearest existing ancestor."""
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"{existing}: is not a directory")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing}: the directory is not writable")


@contextmanager
def _lock_directory(directory: Path, operation: int) -> Iterator[None]:
    _check_directory_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    message = f"{directory}: another run is using this directory"
    with _lock_path(directory, os.O_RDONLY, operation, message):
        yield


@contextmanager
def _lock_entry(directory: Path, name: str, message: str) -> Iterator[None]:
    """Lock `name` through a hidden file, since an atomic write replaces the output's inode."""
    lock_file = directory / f".{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.lock"
    with ExitStack() as stack:
        with attach_path_to_errors(directory / name):
            flags = os.O_RDWR | os.O_CREAT
            stack.enter_context(_lock_path(lock_file, flags, fcntl.LOCK_EX, message))
        stack.callback(lock_file.unlink, missing_ok=True)
        yield


@contextmanager
def _lock_path(path: Path, flags: int, operation: int, message: str) -> Iterator[None]:
    """The kernel releases a `flock` when its process ends, so SIGKILL leaves no stale lock."""
    descriptor = os.open(path, flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
            # The previous holder may have renamed or unlinked `path` after it was opened here.
            is_locked = _get_file_id(descriptor) == _get_file_id(path)
        except (BlockingIOError, FileNotFoundError):
            is_locked = False
        if not is_locked:
            raise InputError(message)
        yield
    finally:
        os.close(descriptor)
