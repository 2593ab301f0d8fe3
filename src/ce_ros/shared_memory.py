"""Removes the Fast DDS shared-memory files that killed nodes leave in /dev/shm."""

import fcntl
from contextlib import suppress
from pathlib import Path

_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


def list_shared_memory_files() -> set[Path]:
    """Fast DDS 2 uses the first prefix, and Fast DDS 3 the second."""
    return {
        *_SHARED_MEMORY_DIRECTORY.glob("*fastrtps_*"),
        *_SHARED_MEMORY_DIRECTORY.glob("*fastdds_*"),
    }


def list_segment_files() -> set[Path]:
    """Return the large data segments, without the ports that a restarted node's peers still use."""
    return {path for path in list_shared_memory_files() if "port" not in path.name}


def remove_orphaned_files(files: set[Path]) -> None:
    """Delete the `files` that no process uses. One in use has a locked `_el` or `_sl` file."""
    for path in files:
        name = path.name.removeprefix("sem.").removesuffix("_mutex")
        name = name.removesuffix("_el").removesuffix("_sl")
        if not any(
            _is_locked(_SHARED_MEMORY_DIRECTORY / f"{name}{suffix}") for suffix in ("_el", "_sl")
        ):
            with suppress(FileNotFoundError, PermissionError):
                path.unlink()


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False
