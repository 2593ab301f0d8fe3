"""One backend for each kind of model. To add a kind, subclass `Backend` and register it here."""

from ce_core.formats.model_file import IMPORTED_ARCHITECTURE, Model
from ce_detector.backends.base import Backend
from ce_detector.backends.native import NativeBackend
from ce_detector.backends.torchvision import TorchvisionBackend

_BACKENDS_BY_ARCHITECTURE: dict[str, type[Backend]] = {IMPORTED_ARCHITECTURE: TorchvisionBackend}


def create_backend(model: Model) -> Backend:
    """Select the backend for `model`. This is cheap: no network is built or loaded."""
    return _BACKENDS_BY_ARCHITECTURE.get(model.spec.architecture, NativeBackend)(model)
