"""Reading a ROS 2 bag: a directory, or one MCAP or SQLite file."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rosbags.rosbag2 import Reader

from ce_core.errors import InputError, format_error

_STORAGE_SUFFIXES = (".mcap", ".db3")


@dataclass(frozen=True)
class TopicInfo:
    type: str
    count: int


def is_bag(path: Path) -> bool:
    if path.is_dir():
        return any(
            file.suffix in _STORAGE_SUFFIXES or file.name.endswith(".db3.zstd")
            for file in path.iterdir()
        )
    return path.suffix.lower() in (*_STORAGE_SUFFIXES, ".bag") or path.name == "metadata.yaml"


class Bag:
    def __init__(self, path: Path) -> None:
        self.path, self._storage_paths = path, _list_storage_paths(path)
        self.topics: dict[str, TopicInfo] = {}
        boundary_times_ns = []
        for reader in self._open_readers():
            for connection in reader.connections:
                topic_info = self.topics.get(connection.topic, TopicInfo(connection.msgtype, 0))
                if connection.msgcount and connection.msgtype == topic_info.type:
                    self.topics[connection.topic] = TopicInfo(
                        connection.msgtype, topic_info.count + connection.msgcount
                    )
            if reader.message_count:
                boundary_times_ns += [reader.start_time, reader.end_time]
        self.start_time_ns, self.end_time_ns = (
            min(boundary_times_ns, default=0),
            max(boundary_times_ns, default=0),
        )
        """In nanoseconds, by the recorder's clock."""

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, bytes]]:
        """Yield (topic, recording time in nanoseconds, serialised data), ordered by time."""
        for reader in self._open_readers() if any(topics) else ():
            connections = [
                connection
                for connection in reader.connections
                if connection.msgcount
                and connection.topic in topics
                and connection.msgtype == self.topics[connection.topic].type
            ]
            with self._convert_read_errors():
                for connection, time_ns, data in (
                    reader.messages(connections) if connections else ()
                ):
                    yield connection.topic, time_ns, bytes(data)

    def decode_message(self, topic: str, data: bytes, message_type: type) -> Any:
        from rclpy.serialization import deserialize_message

        try:
            return deserialize_message(data, message_type)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise InputError(f"{self.path}: a message on {topic} cannot be deserialised") from error

    def read_first_message(self, topic: str, message_type: type) -> tuple[int, Any]:
        with closing(self.read_messages([topic])) as messages:  # type: ignore[type-var]
            for _, time_ns, data in messages:
                return time_ns, self.decode_message(topic, data, message_type)
        raise InputError(f"{self.path}: the metadata lists {topic}, but it has no messages")

    def _open_readers(self) -> Iterator[Reader]:
        for storage_path in self._storage_paths:
            with self._convert_read_errors():
                _check_sqlite_pages(storage_path)
                reader = Reader(storage_path)
                reader.open()
            with closing(reader):
                yield reader

    @contextmanager
    def _convert_read_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # SQLite, zstd and the parser raise unrelated types
            cause = format_error(error) or "the file is corrupt"
            raise InputError(f"{self.path}: not a readable ROS 2 bag: {cause}") from error


def _check_sqlite_pages(storage_path: Path) -> None:
    """SQLite pads a truncated page with zeros, which would decode as valid pixels and poses."""
    files = storage_path.iterdir() if storage_path.is_dir() else [storage_path]
    for file in (file for file in files if file.suffix == ".db3"):
        with file.open("rb") as stream:
            page_size = int.from_bytes(stream.read(18)[16:], "big")
        if page_size and file.stat().st_size % page_size:
            raise ValueError(f"{file.name} is truncated, or is not an SQLite file")


def _list_storage_paths(path: Path) -> list[Path]:
    path.stat()
    if path.suffix.lower() == ".bag":
        raise InputError(f"{path}: is a ROS 1 bag; `rosbags-convert` converts it to ROS 2")
    directory = path.parent if path.name == "metadata.yaml" else path
    if not directory.is_dir() or (directory / "metadata.yaml").exists():
        return [directory]
    # A recorder that lost power leaves no metadata.
    files = [file for file in directory.iterdir() if file.suffix in _STORAGE_SUFFIXES]
    if not files:
        raise InputError(f"{path}: holds no .mcap or .db3 file")
    return sorted(
        files, key=lambda file: re.sub(r"\d+", lambda match: match[0].zfill(9), file.name)
    )
