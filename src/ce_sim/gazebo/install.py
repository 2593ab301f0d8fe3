"""Locates the Gazebo installation and builds the commands that run it."""

from __future__ import annotations

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from ce_core.errors import InputError

WORLD_FILE_NAME, BRIDGE_FILE_NAME = "world.sdf", "bridge.yaml"
PREFIX_VARIABLE = "CLOUD_EDGE_GAZEBO"
NOT_INSTALLED_MESSAGE = (
    f"Gazebo is not installed: run `make sim`, or set {PREFIX_VARIABLE} to its conda prefix"
)

# ROS's libraries and Python modules must not shadow those of the conda prefix.
_ACTIVATION_SCRIPT = """
unset LD_LIBRARY_PATH PYTHONPATH PYTHONHOME GZ_CONFIG_PATH
export CONDA_PREFIX="$0" PATH="$0/bin:$PATH"
for script in "$0"/etc/conda/activate.d/*.sh; do . "$script"; done
exec "$@"
"""


def build_server_command(world_path: Path) -> list[str]:
    """`setpriv` makes the kernel kill the server when its parent process exits for any reason."""
    server = ["gz", "sim", "-s", "-r", "--headless-rendering", str(world_path)]
    return ["setpriv", "--pdeathsig", "KILL", *server]


def build_flight_commands(world_directory: Path) -> dict[str, list[str]]:
    """Return the commands that run the world in `world_directory`, by process name.

    A conda installation of Gazebo also requires this package's `bridge` node.
    """
    server = build_server_command(world_directory / WORLD_FILE_NAME)
    if gazebo := CondaGazebo.find_installation():
        return {"gazebo": gazebo.wrap_command(server)}
    prefixes = filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep))
    bridge = shutil.which(
        "parameter_bridge", path=":".join(f"{prefix}/lib/ros_gz_bridge" for prefix in prefixes)
    )
    if not bridge or not shutil.which("gz"):
        raise InputError(f"{NOT_INSTALLED_MESSAGE}, or source a ROS that has ros_gz_bridge")
    config = (
        f"config_file:={json.dumps(str(world_directory / BRIDGE_FILE_NAME), ensure_ascii=False)}"
    )
    return {"gazebo": server, "ros_gz_bridge": [bridge, "--ros-args", "-p", config]}


def get_isolated_transport_environment() -> dict[str, str]:
    """Return variables that restrict Gazebo to loopback, in a partition unique to this process."""
    return {"GZ_IP": "127.0.0.1", "GZ_PARTITION": f"cloud_edge_{os.getpid()}"}


@dataclass(frozen=True)
class CondaGazebo:
    prefix: Path

    @classmethod
    def find_installation(cls) -> CondaGazebo | None:
        prefix = Path(os.environ.get(PREFIX_VARIABLE) or Path(sys.prefix, "gazebo")).absolute()
        return cls(prefix) if (prefix / "bin/gz").exists() else None

    @classmethod
    def require_installation(cls) -> CondaGazebo:
        if installation := cls.find_installation():
            return installation
        raise InputError(NOT_INSTALLED_MESSAGE)

    def wrap_command(self, command: list[str]) -> list[str]:
        return ["bash", "-c", _ACTIVATION_SCRIPT, str(self.prefix), *command]
