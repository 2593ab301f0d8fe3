"""A node's content-addressed files (blobs). A download is visible only once it is complete."""

import hashlib
import re
from collections.abc import Callable, Collection
from pathlib import Path

from ce_core.errors import InputError
from ce_core.files import attach_path_to_errors, remove_partial_files, write_atomically

CHUNK_BYTES = 256 << 10
MAX_BLOB_BYTES = 512 << 20


def _compute_blob_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class BlobStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        remove_partial_files(directory)

    def get_path(self, name: str) -> Path:
        if not re.fullmatch("[0-9a-f]{32}", name):
            raise InputError(f"{name[:64]!r} is not a valid blob name (32 hexadecimal digits)")
        return self._directory / name

    def write_blob(self, data: bytes) -> str:
        write_atomically(self.get_path(name := _compute_blob_name(data)), data)
        return name

    def read_chunk(self, name: str, offset: int) -> tuple[bytes, int]:
        """Return the chunk that starts at `offset`, and the size of the whole blob."""
        with self.get_path(name).open("rb") as stream:
            size = stream.seek(0, 2)
            stream.seek(min(offset, size))
            return stream.read(CHUNK_BYTES), size

    def download_blob(self, name: str, read_chunk: Callable[[str, int], tuple[bytes, int]]) -> Path:
        """Download a blob with a peer's `read_chunk`, resuming any interrupted download."""
        path = self.get_path(name)
        if path.exists():
            return path
        partial_path = path.with_suffix(".part")
        with attach_path_to_errors(path), partial_path.open("ab") as stream:
            while True:
                data, size = read_chunk(name, stream.tell())
                if size > MAX_BLOB_BYTES or len(data) > CHUNK_BYTES:
                    raise InputError(
                        f"blob {name} is too large: size={size:,} (at most {MAX_BLOB_BYTES:,}), "
                        f"chunk size={len(data):,} (at most {CHUNK_BYTES:,})"
                    )
                stream.write(data)
                if not data or stream.tell() >= size:
                    break
        if _compute_blob_name(partial_path.read_bytes()) != name:
            partial_path.unlink()
            raise InputError(f"blob {name} is corrupt: its content does not match its hash")
        return partial_path.replace(path)

    def delete_all_except(self, names: Collection[str]) -> None:
        for path in self._directory.glob("[0-9a-f]" * 32 + "*"):
            if path.stem not in names:
                path.unlink(missing_ok=True)
