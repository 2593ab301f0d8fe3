"""Starting, restarting and stopping node processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ce_core.config.deployment import NodeSpec
from ce_core.config.fleet import Fleet
from ce_ros.node_process import PARENT_PID_VARIABLE

_MODULES_BY_EXECUTABLE = {
    "detector": "ce_detector.node",
    "detectors": "ce_detector.node.pool",
    "fusion": "ce_fusion.node",
    "cloud": "ce_pruning.node.cloud",
    "edge": "ce_pruning.node.edge",
    "uav": "ce_pruning.node.uav",
    "policy": "ce_policy.node",
    "bridge": "ce_sim.node.bridge",
    "pilot": "ce_sim.node.pilot",
    "source": "ce_sources.node",
}
_SHUTDOWN_TIMEOUT_SECONDS = 10.0


class ChildProcess:
    def __init__(self, command: list[str], log_path: Path, environment: Mapping[str, str]) -> None:
        self._command, self.log_path = command, log_path
        log_path.parent.mkdir(parents=True, exist_ok=True)
        self._environment = {**os.environ, **environment, PARENT_PID_VARIABLE: str(os.getpid())}
        self.start()

    def start(self) -> None:
        # A new session lets `killpg` reach the subprocesses of the node, and keeps Ctrl-C
        # from reaching any process but the supervisor.
        with self.log_path.open("ab") as log_file:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        self.start_time_seconds = time.monotonic()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def read_exit_reason(self) -> str:
        lines = self.log_path.read_text(errors="replace").strip().splitlines()
        if not lines or (self.exit_status or 0) <= 0:
            return f"exit status {self.exit_status}"
        return lines[-1].removeprefix("error: ")

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def wait_or_kill(self, deadline: float) -> None:
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class NodeProcess(ChildProcess):
    def __init__(
        self, spec: NodeSpec, output_directory: Path, environment: Mapping[str, str]
    ) -> None:
        self.spec = spec
        remappings = {"__node": spec.name, "__ns": f"/{spec.namespace}", **spec.remappings}
        command = [sys.executable, "-m", _MODULES_BY_EXECUTABLE[spec.executable], "--ros-args"]
        command += ["--params-file", str(spec.write_parameters(output_directory / "parameters"))]
        command += ["--disable-external-lib-logs"]
        for source_name, target_name in remappings.items():
            command += ["-r", f"{source_name}:={target_name}"]
        log_path = output_directory / "logs" / f"{spec.path.replace('/', '.')}.log"
        super().__init__(command, log_path, environment)


def stop_processes(processes: Sequence[ChildProcess]) -> None:
    for process in processes:
        process.interrupt()
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
    for process in processes:
        process.wait_or_kill(deadline)


def list_local_views(fleet: Fleet) -> list[str]:
    return [
        name for name, view in fleet.views.items() if is_local_host(view.host or fleet.ground_host)
    ]


def is_local_host(host: str | None) -> bool:
    """Whether a socket can bind to `host`, as only local addresses allow. Sends no packet."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        try:
            udp_socket.bind((host or "127.0.0.1", 0))
        except OSError:
            return False
    return True
