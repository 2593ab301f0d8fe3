"""The network in torch: the CUDA path, and the reference that int8 is checked against."""

import threading
from collections import defaultdict
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor, nn

from ce_core.errors import InputError
from ce_models.layers import BackboneHeadNetwork
from ce_models.runtimes import Program
from ce_models.training.hardware import move_to_device

_MAX_BATCH_PIXELS = 16 << 20  # eight 1080p frames, which fit in a small GPU's memory

PendingRequest = tuple[np.ndarray, "Future[list[np.ndarray]]"]


def resolve_torch_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"device={name!r} is not one of auto, cpu, cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device='cuda' was requested, but torch finds no GPU")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


class EagerRuntime:
    """Thread-safe. A request is never delayed to fill a batch, but requests that queued while the
    network was busy run as one batch."""

    def __init__(self, program: Program, device: str, threads: int, *, use_float16: bool) -> None:
        self._device, self._uses_float16 = resolve_torch_device(device), use_float16
        if threads:
            torch.set_num_threads(threads)
        self._network = program.build_network().to(self._device)
        for layer in self._network.modules() if use_float16 else ():
            # Otherwise autocast would convert the weights on every call.
            if isinstance(layer, nn.Conv2d | nn.Linear):
                move_to_device(layer, self._device).half()
        self._inference_lock, self._pending_requests = threading.Lock(), list[PendingRequest]()

    def __call__(self, tile: np.ndarray) -> list[np.ndarray]:
        future: Future[list[np.ndarray]] = Future()
        self._pending_requests.append((tile, future))
        with self._inference_lock:
            if not future.done():
                requests_by_shape: dict[tuple[int, ...], list[PendingRequest]] = defaultdict(list)
                for _ in range(len(self._pending_requests)):
                    request = self._pending_requests.pop(0)
                    requests_by_shape[request[0].shape].append(request)
                for (height, width, _), requests in requests_by_shape.items():
                    batch_size = max(_MAX_BATCH_PIXELS // (height * width), 1)
                    for start in range(0, len(requests), batch_size):
                        self._serve_requests(requests[start : start + batch_size])
        return future.result()

    def _serve_requests(self, batch: list[PendingRequest]) -> None:
        try:
            outputs = self.run_batch(np.stack([tile for tile, _ in batch]))
        except BaseException as error:  # every caller re-raises it, so that none blocks forever
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), tile_outputs in zip(batch, outputs, strict=True):
                future.set_result(tile_outputs)

    @torch.inference_mode()
    def run_batch(self, tiles: np.ndarray) -> list[list[np.ndarray]]:
        """Uses one copy to the device for all `tiles`, and one copy back for each tile's
        outputs."""
        network, images = self._network, torch.from_numpy(tiles).to(self._device)
        with torch.autocast(self._device.type, torch.float16, enabled=self._uses_float16):
            single_images = images.split(1)
            if not isinstance(network, BackboneHeadNetwork):
                return [_copy_to_host(network(image)) for image in single_images]
            levels = zip(
                *(level.split(1) for level in network.forward_backbone(images)), strict=True
            )
            pairs = zip(levels, single_images, strict=True)
            outputs = [
                network.forward_heads(list(image_levels), image) for image_levels, image in pairs
            ]
        return list(map(_copy_to_host, outputs))


def _copy_to_host(outputs: tuple[Tensor, ...]) -> list[np.ndarray]:
    concatenated = torch.cat([output.float().flatten() for output in outputs]).cpu()
    parts = concatenated.split([output.numel() for output in outputs])
    return [part.view(output.shape).numpy() for part, output in zip(parts, outputs, strict=True)]
