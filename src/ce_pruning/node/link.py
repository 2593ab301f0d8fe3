"""A node's blob transfers and service calls to its peers, with byte counts."""

import math
import threading
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cloud_edge import msg, srv
from rclpy.node import Node
from rclpy.serialization import serialize_message

from ce_core.errors import InputError
from ce_pruning.blobs import BlobStore
from ce_pruning.node.round_context import RoundContext
from ce_ros.calls import Caller, create_signed_service
from ce_ros.parameters import declare_key

SERVICE_TYPES = {
    "start_round": srv.StartRound,
    "finish_round": srv.FinishRound,
    "get_chunk": srv.GetChunk,
}
_MAX_CHUNK_ATTEMPTS = 3


class PeerLink:
    def __init__(self, node: Node, blob_store: BlobStore) -> None:
        self.node, self.blob_store, self.name = node, blob_store, node.get_name()
        self.key = declare_key(node)
        self._callers: dict[tuple[str, str], Caller] = {}
        self._lock = threading.Lock()
        self._bytes_sent: Counter[str] = Counter()
        self._bytes_received: Counter[str] = Counter()
        self.create_service("get_chunk", self._on_get_chunk)

    def connect_peer(self, peer: str, service: str) -> None:
        for name in (service, "get_chunk"):
            self._callers[peer, name] = Caller(
                self.node, self.key, SERVICE_TYPES[name], f"{peer}/{name}"
            )

    def wait_for_peer(self, peer: str, timeout_seconds: float) -> bool:
        return bool(self._callers[peer, "get_chunk"].client.wait_for_service(timeout_seconds))

    def create_service(self, service: str, handler: Callable[[Any, Any], None]) -> None:
        """An `InputError` from `handler` becomes the response's message."""

        def handle_request(request: Any, response: Any) -> None:
            round_id = request.round
            response.round = msg.Round(
                sender=self.name, run=round_id.run, number=round_id.number, model=round_id.model
            )
            if (round_id.sender, "get_chunk") not in self._callers:
                raise InputError(f"sender={round_id.sender[:64]!r} is not a peer of {self.name}")
            try:
                handler(request, response)
            finally:
                self._count_bytes(round_id.sender, [response], [request])

        create_signed_service(
            self.node, self.key, SERVICE_TYPES[service], f"~/{service}", handle_request
        )

    def call_service(
        self,
        peer: str,
        service: str,
        round_context: RoundContext,
        timeout_seconds: float = math.inf,
        **fields: Any,
    ) -> Any:
        request = SERVICE_TYPES[service].Request(round=round_context.round, **fields)
        sent: list[Any] = []
        received = []
        try:
            received.append(
                round_context.call_with_retries(
                    self._callers[peer, service], request, timeout_seconds, sent
                )
            )
        finally:
            self._count_bytes(peer, sent, received)
        if received[0].message:
            raise InputError(received[0].message)
        return received[0]

    def download_blob(self, peer: str, blob_name: str, round_context: RoundContext) -> Path:
        def read_chunk(name: str, offset: int) -> tuple[bytes, int]:
            for _ in range(_MAX_CHUNK_ATTEMPTS):
                response = self.call_service(
                    peer, "get_chunk", round_context, file=name, offset=offset
                )
                if zlib.crc32(response.data) == response.checksum:
                    return response.data.tobytes(), response.size
            raise InputError(f"blob {name} is corrupt: checksum mismatch at offset={offset}")

        return self.blob_store.download_blob(blob_name, read_chunk)

    def pop_byte_counts(self, peer: str) -> tuple[int, int]:
        """Return the bytes sent to and received from `peer`, and reset both counts."""
        with self._lock:
            return self._bytes_sent.pop(peer, 0), self._bytes_received.pop(peer, 0)

    def _count_bytes(self, peer: str, sent: list[Any], received: list[Any]) -> None:
        sent_bytes, received_bytes = (
            sum(len(serialize_message(m)) for m in messages) for messages in (sent, received)
        )
        with self._lock:
            self._bytes_sent[peer] += sent_bytes
            self._bytes_received[peer] += received_bytes

    def _on_get_chunk(self, request: Any, response: Any) -> None:
        data, response.size = self.blob_store.read_chunk(request.file, request.offset)
        response.data.frombytes(data)
        response.checksum = zlib.crc32(data)
