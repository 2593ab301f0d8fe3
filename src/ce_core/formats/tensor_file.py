"""The container format of models, patches and policies: safetensors with a JSON description and a
checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ce_core.errors import InputError
from ce_core.files import check_file_size, write_atomically

FORMAT_VERSION = 1
MAX_BYTES = 4 << 30
_METADATA_KEY = "cloud_edge"

Tensors = Mapping[str, np.ndarray]


def compute_digest(tensors: Tensors, description: object = None) -> str:
    """Return a 16-digit hex hash of `description` and each tensor's name, dtype, shape and data."""
    hasher = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        hasher.update(np.ascontiguousarray(tensor).data)
    return hasher.hexdigest()[:16]


def write_tensors(path: Path, kind: str, description: Mapping[str, Any], tensors: Tensors) -> None:
    write_atomically(path, encode_tensors(kind, description, tensors))


def encode_tensors(kind: str, description: Mapping[str, Any], tensors: Tensors) -> bytes:
    header = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "description": description,
        "checksum": compute_digest(tensors, description),
    }
    contiguous = {name: np.require(tensor, requirements="C") for name, tensor in tensors.items()}
    return save(contiguous, {_METADATA_KEY: json.dumps(header)})


def read_kind(path: Path) -> str:
    return str(read_header(path)["kind"])


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the description and tensors, after verifying the file's kind and checksum."""
    header = read_header(path)
    if header["kind"] != kind:
        raise InputError(f"{path}: is a {header['kind']} file; expected a {kind} file")
    with translate_format_errors(path, kind), safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if compute_digest(tensors, header["description"]) != header["checksum"]:
            raise InputError("the file is corrupt (checksum mismatch)")
        require_valid(isinstance(header["description"], dict), "description")
    return header["description"], tensors


@contextmanager
def translate_format_errors(path: Path, kind: str) -> Iterator[None]:
    """Convert parsing errors to `InputError`. A valid checksum does not imply valid contents."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except KeyError as error:
        raise InputError(f"{path}: not a valid {kind} file (missing key {error})") from error
    except (SafetensorError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: not a valid {kind} file ({error})") from error


def require_valid(condition: object, field_name: str) -> None:
    """Raise `ValueError` unless `condition` is true. Use inside `translate_format_errors`."""
    if not condition:
        raise ValueError(f"invalid {field_name}")


def is_name_tuple(names: object) -> bool:
    return isinstance(names, tuple) and bool(names) and all(isinstance(name, str) for name in names)


def read_header(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    check_file_size(path, MAX_BYTES)
    try:
        with safe_open(path, "numpy") as file:
            header: dict[str, Any] = json.loads((file.metadata() or {})[_METADATA_KEY])
        version = header["format_version"]
    except SafetensorError as error:
        raise InputError(f"{path}: not a complete safetensors file ({error})") from error
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: a safetensors file that cloud_edge did not write") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: format version {version} needs a newer cloud_edge")
    if not header.keys() >= {"kind", "description", "checksum"}:
        raise InputError(f"{path}: the file is corrupt (incomplete header)")
    return header


def is_tensor_file(path: Path) -> bool:
    """Check the extension, or else the signature: an 8-byte header length followed by JSON."""
    if path.suffix.lower() == ".safetensors":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(9)[4:] == b"\0\0\0\0{"
