"""File helpers. An atomic write leaves the complete old or new file after a crash."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ce_core.errors import InputError

PARTIAL_FILE_PATTERN = ".*.partial"

# Entries of a run's output directory.
REPORT_FILE_NAME = "report.html"
RUN_LOG_FILE_NAME = "result.xlsx"
PATCH_DIRECTORY_NAME = "patches"


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Attribute any `OSError` to `path`: ENOSPC names no file, and others may name a temporary."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with attach_path_to_errors(path):
            with partial_path.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of a killed writer. `directory` must have no other writer."""
    for path in directory.glob(PARTIAL_FILE_PATTERN):
        path.unlink()


def check_file_size(path: Path, max_bytes: int) -> None:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: is over the limit of {max_bytes:,} bytes")


def make_absolute(path: Path) -> Path:
    """Unlike `Path.resolve`, preserve symlinks, so a linked directory keeps its name and
    siblings."""
    return Path(os.path.normpath(path.absolute()))
