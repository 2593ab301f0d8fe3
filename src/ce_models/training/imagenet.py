"""ImageNet weights, from the Hugging Face Hub or from a file."""

import logging
import os
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from ce_core.errors import InputError
from ce_models.backbone import Backbone

_WEIGHTS_FILE = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 86_400  # the HTTP client overflows on timeouts of more than 24 days


def load_imagenet_weights(backbone: Backbone, path: Path | None) -> None:
    """Without `path`, the weights come from the Hub's cache or are downloaded."""
    path = path or _download_weights(backbone.hub_name)
    try:
        backbone.load_imagenet(load_file(path))
    except SafetensorError as error:
        raise InputError(f"{path}: not a complete safetensors file ({error})") from error
    except ValueError as error:
        raise InputError(
            f"{path}: these weights do not have the layers of {backbone.hub_name} ({error})"
        ) from error


def _download_weights(hub_name: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when the library is imported
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(hub_name, _WEIGHTS_FILE)
    if isinstance(cached, str):
        return Path(cached)
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)  # it logs every retry
    try:
        return Path(hf_hub_download(hub_name, _WEIGHTS_FILE))
    except Exception as error:  # the errors of the Hub, HTTP and Xet clients share no other base
        raise InputError(
            f"{hub_name}: cannot download the ImageNet weights ({type(error).__name__}); "
            f"copy its {_WEIGHTS_FILE} from huggingface.co and pass --backbone FILE"
        ) from error
