"""Checks of the hardware, libraries, transport and key. They send no message and create no key.

Each check imports its own dependencies, so that a missing library fails only that check.
"""

import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ce_core.errors import InputError, format_error

if TYPE_CHECKING:
    from ce_core.config.fleet import Fleet

_CORE_MODULES = "numpy", "cv2", "scipy", "pydantic", "pyproj", "safetensors", "openpyxl", "rosbags"
_TRAINING_MODULES = "torch", "torchvision", "torch_pruning"
_ROS_MODULES = "rclpy", "sensor_msgs.msg", "nav_msgs.msg", "vision_msgs.msg", "cloud_edge.msg"
_INT8_CPU_FLAGS = {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"}
_MIN_SHARED_MEMORY_MEGABYTES = 128  # enough for `ce up` with one image source


@dataclass(frozen=True)
class CheckResult:
    name: str
    ok: bool
    required: bool
    text: str


def run_environment_checks(fleet: "Fleet | None") -> list[CheckResult]:
    """Use the model, transport and key of `fleet`, or the defaults if it is None."""
    required: dict[str, Callable[[], str]] = {
        "machine": _describe_machine,
        "libraries": partial(
            _check_module_versions, _CORE_MODULES, "pip install -r requirements.txt"
        ),
        "training": partial(
            _check_module_versions, _TRAINING_MODULES, "pip install -r requirements.txt"
        ),
        "runtime": partial(_check_runtime, fleet),
        "ros": _check_ros,
        "transport": partial(_check_transport, fleet),
        "shared memory": _check_shared_memory,
        "key": partial(_check_key, fleet),
    }
    optional: dict[str, Callable[[], str]] = {
        "ros2 launch": partial(_check_installed, "launch_ros", "`ce up` starts the same nodes"),
        "geotiff": partial(_check_installed, "rasterio", "pip install rasterio"),
        "onnx": partial(_check_installed, "onnxscript", "pip install onnxscript"),
        "gazebo": _check_gazebo,
    }
    results = []
    for name, check in (required | optional).items():
        try:
            results.append(CheckResult(name, True, name in required, check()))
        except Exception as error:  # a broken installation can raise any type
            results.append(CheckResult(name, False, name in required, format_error(error)))
    return results


def _describe_machine() -> str:
    int8_flags = sorted(_INT8_CPU_FLAGS & set(Path("/proc/cpuinfo").read_text().split()))
    int8_support = ", ".join(int8_flags) or "no int8 dot-product instructions (slower)"
    core_count = len(os.sched_getaffinity(0))
    python_version = platform.python_version()
    return f"{platform.machine()}, {core_count} cores, {int8_support}; Python {python_version}"


def _check_module_versions(module_names: tuple[str, ...], install_hint: str) -> str:
    if missing_modules := [name for name in module_names if not find_spec(name.partition(".")[0])]:
        raise InputError(f"{', '.join(missing_modules)} missing: {install_hint}")
    return ", ".join(
        f"{name} {getattr(import_module(name), '__version__', '')}".strip() for name in module_names
    )


def _check_installed(module_name: str, install_hint: str) -> str:
    if not find_spec(module_name):
        raise InputError(f"{module_name} is not installed: {install_hint}")
    return f"{module_name} is installed"


def _check_runtime(fleet: "Fleet | None") -> str:
    import numpy as np

    from ce_core.config.settings import DetectorSettings
    from ce_detector import Detector
    from ce_models.runtimes import resolve_device
    from ce_models.runtimes.engine import openvino

    settings = fleet.detector if fleet else DetectorSettings()
    detector = Detector.from_settings(fleet.model if fleet else None, settings)
    detector(np.zeros((64, 64, 3), np.uint8))
    runtime_names = {
        "cpu": f"int8 on OpenVINO {openvino.__version__.partition('-')[0]}",
        "cuda": "half precision on CUDA",
        "reference": "float32 on torch",
    }
    return (
        f"model {detector.model.identity} runs in {runtime_names[resolve_device(settings.device)]}"
    )


def _check_ros() -> str:
    _check_module_versions(_ROS_MODULES, "install with pip, or source the colcon workspace")
    from rclpy.utilities import get_rmw_implementation_identifier

    return f"rclpy and the messages, on {get_rmw_implementation_identifier()}"


def _check_transport(fleet: "Fleet | None") -> str:
    from ce_ros.middleware import get_profile_paths, select_fast_dds
    from ce_ros.transport import get_domain_id

    if fleet and fleet.transport == "fleet":
        select_fast_dds()
    profile = next(iter(get_profile_paths()), None)
    system_transport = (
        f"the profile {profile}" if profile else "the middleware's defaults, with multicast"
    )
    if fleet is None:
        return f"a fleet is restricted to its hosts; a standalone node uses {system_transport}"
    text = f"domain {get_domain_id(fleet)}, {fleet.transport_description}"
    return f"{text}: {system_transport}" if fleet.transport == "system" else text


def _check_shared_memory() -> str:
    free_megabytes = shutil.disk_usage("/dev/shm").free >> 20
    if free_megabytes < _MIN_SHARED_MEMORY_MEGABYTES:
        raise InputError(
            f"/dev/shm has {free_megabytes} MB free, but needs {_MIN_SHARED_MEMORY_MEGABYTES} MB; "
            "pass --shm-size=1g to Docker"
        )
    return f"{free_megabytes} MB free in /dev/shm"


def _check_key(fleet: "Fleet | None") -> str:
    from ce_core.keys import get_key_path, load_key

    if not (path := get_key_path(fleet.key if fleet else None)).exists():
        return f"the first node will create {path}"
    return f"{path} has fingerprint {load_key(path).fingerprint}"


def _check_gazebo() -> str:
    from ce_sim.gazebo.install import build_flight_commands

    return (
        "a system install"
        if "ros_gz_bridge" in build_flight_commands(Path())
        else "from conda-forge"
    )
