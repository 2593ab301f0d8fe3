"""A real edge node between a mock cloud and mock UAVs."""

import time
import zlib

import numpy as np
import pytest
from cloud_edge import msg, srv

from ce_pruning.blobs import BlobStore
from ce_pruning.rounds import RoundParameters, RoundReply, RoundRequest, compute_layout_hash
from ce_pruning.snapshot import ModelSnapshot
from ce_ros.calls import create_signed_service

pytestmark = pytest.mark.nodes

UAVS = ("a", "b", "c")


class MockPeers:
    def __init__(self, probe, directory):
        self.probe, self.blobs = probe, BlobStore(directory / "peers")
        self.start_requests, self.finish_requests = [], []
        node_parameters = {"uavs": [*UAVS, "offline"], "folder": str(directory / "edge")}
        self.process = probe.start_node("edge", node_parameters, remap=["__node:=edge"])
        for name in ("cloud", *UAVS):
            create_signed_service(
                probe.node, probe.key, srv.GetChunk, f"{name}/get_chunk", self._on_get_chunk
            )
        for name in UAVS:
            create_signed_service(
                probe.node,
                probe.key,
                srv.StartRound,
                f"{name}/start_round",
                self._create_recorder(self.start_requests),
            )
        create_signed_service(
            probe.node,
            probe.key,
            srv.FinishRound,
            "cloud/finish_round",
            self._create_recorder(self.finish_requests),
        )
        probe.wait_until(lambda: probe.get_status("edge"))

    def _on_get_chunk(self, request, response):
        data, response.size = self.blobs.read_chunk(request.file, request.offset)
        response.data.frombytes(data)
        response.checksum = zlib.crc32(data)

    def _create_recorder(self, requests):
        def record_request(request, response):
            requests.append(request)
            response.accepted = True

        return record_request

    def make_round_id(self, sender, number=None):
        number, model = number or self.request.parameters.round, self.request.snapshot.identity
        return msg.Round(sender=sender, run="r", number=number, model=model)

    def start_round(self, number, uavs, seconds):
        weights, plan = self.blobs.write_blob(b"weights" * 100_000), np.ones(1, bool)
        parameters = RoundParameters(
            run="r",
            round=number,
            work="rank",
            uavs=uavs,
            layout=compute_layout_hash({"ranks": plan * 1.0}),
        )
        self.request = RoundRequest(parameters, ModelSnapshot(weights, weights, plan, plan, {}))
        self.start_requests.clear()
        fields = {
            "order": self.blobs.write_blob(self.request.encode()),
            "files": [weights],
            "seconds": seconds,
        }
        return self.probe.call_service(
            srv.StartRound, "edge/start_round", round=self.make_round_id("cloud"), **fields
        )

    def finish_round(self, sender, rank, count=1, number=None):
        reply = self.blobs.write_blob(
            RoundReply.from_request(self.request, {"ranks": np.array([rank])}, count=count).encode()
        )
        round_id = self.make_round_id(sender, number)
        return self.probe.call_service(
            srv.FinishRound, "edge/finish_round", round=round_id, reply=reply
        )

    def wait_for_reply(self):
        def read_chunk(file, offset):
            response = self.probe.call_service(
                srv.GetChunk,
                "edge/get_chunk",
                round=self.make_round_id("cloud"),
                file=file,
                offset=offset,
            )
            return response.data.tobytes(), response.size

        self.probe.wait_until(lambda: self.finish_requests)
        return RoundReply.load(
            self.blobs.download_blob(self.finish_requests.pop().reply, read_chunk)
        ).validate_against(self.request)


def test_edge_averages_valid_replies_rejects_others_and_meets_its_deadline(probe, tmp_path):
    peers = MockPeers(probe, tmp_path)
    assert peers.start_round(5, (*UAVS, "offline"), 50.0).accepted
    probe.wait_until(lambda: len(peers.start_requests) >= 3)
    assert (
        peers.start_requests[0].round == peers.make_round_id("edge")
        and peers.start_requests[0].seconds < 50
    )
    assert peers.finish_round("a", 9.0, number=4).message.startswith("stale")
    assert peers.finish_round("a", 1.0, 30).accepted
    assert peers.finish_round("a", 9.0).message.startswith("duplicate")
    assert "not a peer" in peers.finish_round("unknown", 9.0).message
    peers.finish_round("b", 5.0, 10)
    peers.finish_round("c", np.nan)
    merged = peers.wait_for_reply()
    assert (merged.tensors["ranks"], merged.metadata.count) == ([2.0], 40)
    assert merged.metadata.missing == {
        "c": "malformed: ranks is not finite",
        "offline": "no answer",
    }
    assert (
        merged.metadata.efforts["b"].bytes_up > 400
        and not merged.metadata.efforts["offline"].bytes_up
    )

    assert peers.start_round(4, UAVS, 50.0).message.startswith("stale")
    start_time = time.monotonic()
    peers.start_round(6, ("a", "b"), 4.0)
    probe.wait_until(lambda: peers.start_requests)
    peers.finish_round("a", 3.0)
    # The edge must reply before its deadline, without waiting for b.
    merged = peers.wait_for_reply()
    assert merged.metadata.missing == {"b": "past the deadline"}
    assert merged.tensors["ranks"] == pytest.approx([3]) and time.monotonic() - start_time > 3
    with open(f"/proc/{peers.process.popen.pid}/maps") as maps:  # noqa: PTH123
        assert "libtorch" not in maps.read()
