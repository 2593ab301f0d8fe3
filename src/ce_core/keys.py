"""The fleet's shared secret key: a file of 64 hex digits that is created on first use."""

import hmac
import os
import re
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ce_core.errors import InputError
from ce_core.files import attach_path_to_errors

_KEY_BYTES = 32


@dataclass(frozen=True)
class Key:
    path: Path
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(_KEY_BYTES), repr=False)

    def compute_mac(self, data: bytes) -> bytes:
        return hmac.digest(self.secret, data, "sha256")

    @property
    def fingerprint(self) -> str:
        """A short identifier for comparing keys between hosts. It does not reveal the key."""
        return self.compute_mac(b"fingerprint")[:4].hex()


def get_user_directory() -> Path:
    return Path(os.environ.get("ROS_HOME") or "~/.ros").expanduser() / "cloud_edge"


def get_key_path(key_file: str | Path | None = None) -> Path:
    """The default is outside fleet files and results, since those get shared and committed."""
    return Path(key_file).expanduser() if key_file else get_user_directory() / "fleet.key"


def load_key(key_file: str | Path | None = None) -> Key:
    if not (path := get_key_path(key_file)).exists():
        _create_key_file(path)
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        digits = stream.read(8 * _KEY_BYTES).strip()
    if not re.fullmatch(f"[0-9a-fA-F]{{{2 * _KEY_BYTES}}}", digits):
        raise InputError(f"{path}: is not a fleet key; expected {2 * _KEY_BYTES} hex digits")
    if path.stat().st_mode & 0o077:
        raise InputError(f"{path}: other users have access to this key; run chmod 600 on it")
    return Key(path, bytes.fromhex(digits))


def _create_key_file(path: Path) -> None:
    """Create the key atomically. If several nodes start concurrently, exactly one succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        attach_path_to_errors(path),
        tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as temporary_file,
    ):
        temporary_file.write(f"{Key(path).secret.hex()}\n".encode())
        os.fsync(temporary_file.fileno())
        with suppress(FileExistsError):
            os.link(temporary_file.name, path)
