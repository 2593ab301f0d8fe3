"""A running fleet: its node processes, and a monitor node that subscribes to /diagnostics."""

from __future__ import annotations

import logging
import math
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions

from ce_core.config.deployment import NodeSpec, compose_detectors
from ce_core.config.fleet import CLOUD_NODE_NAME, Fleet
from ce_core.errors import InputError
from ce_fleet.supervisor.processes import NodeProcess, stop_processes
from ce_ros.middleware import enforce_profile
from ce_ros.shared_memory import list_segment_files, list_shared_memory_files, remove_orphaned_files
from ce_ros.transport import CLIENT_ROLE, MONITOR_ROLE, prepare_transport_environment

_LOGGER = logging.getLogger(__name__)
_STATUS_TIMEOUT_SECONDS = 4.0
_MAX_STARTUP_KILLS = 8
_MAX_STATUSES = 4096
_MAX_RESTART_BACKOFF = 8  # in multiples of the status timeout


@dataclass(frozen=True)
class NodeStatus:
    values: dict[str, str]
    warning: str
    receive_time_seconds: float

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self.receive_time_seconds > _STATUS_TIMEOUT_SECONDS


class RunningFleet:
    def __init__(
        self,
        node: Node,
        processes: list[NodeProcess],
        received_signals: list[int],
        report_callback: Callable[[str], None],
    ) -> None:
        self._report_callback = report_callback
        self.node, self._processes, self._received_signals = node, processes, received_signals
        self.statuses: dict[str, NodeStatus] = {}
        """The latest status by node path, such as `north/detector`."""
        self._startup_failure_counts = Counter[str]()
        self._initial_memory_segments = list_segment_files()
        self._restart_times: dict[str, float] = {}
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        # Nodes publish a status every second, so retransmitting one would waste radio bandwidth.
        qos = QoSProfile(depth=256, reliability=ReliabilityPolicy.BEST_EFFORT)
        node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, qos)

    def get_status_value(self, node_path: str, key: str) -> str:
        return self.statuses[node_path].values.get(key, "") if node_path in self.statuses else ""

    def get_status_number(self, node_path: str, key: str) -> float:
        """NaN if the value is missing or not numeric, since /diagnostics is unauthenticated."""
        try:
            return float(self.get_status_value(node_path, key))
        except ValueError:
            return math.nan

    def is_ready(self) -> bool:
        return all(process.spec.path in self.statuses for process in self._processes)

    def get_process(self, node_path: str) -> NodeProcess:
        return next(process for process in self._processes if process.spec.path == node_path)

    def spin_until(
        self, condition: Callable[[], bool], timeout_seconds: float | None = None
    ) -> bool:
        """Process callbacks until `condition` holds. Returns False on timeout.

        A received signal raises `KeyboardInterrupt` only here, between callbacks.
        """
        deadline = math.inf if timeout_seconds is None else time.monotonic() + timeout_seconds
        while not condition():
            if self._received_signals:
                raise KeyboardInterrupt
            if (remaining_seconds := deadline - time.monotonic()) < 0:
                return False
            self._executor.spin_once(timeout_sec=min(remaining_seconds, 0.1))
            self._restart_exited_processes()
        return True

    def _restart_exited_processes(self) -> None:
        """A cloud node exits when pruning completes or fails, so it restarts only if killed."""
        for process in self._processes:
            exit_status, path = process.exit_status, process.spec.path
            if exit_status is None:
                continue
            if process.spec.executable == CLOUD_NODE_NAME and exit_status >= 0:
                if exit_status:
                    raise _create_exit_error(process)
            elif path not in self._restart_times:
                self._schedule_restart(process)
            elif time.monotonic() >= self._restart_times[path]:
                del self._restart_times[path]
                self._report_callback(f"{path} exited ({process.read_exit_reason()}); restarting")
                remove_orphaned_files(list_segment_files() - self._initial_memory_segments)
                process.start()

    def _schedule_restart(self, process: NodeProcess) -> None:
        """A node that exits without ever publishing a status cannot start, which ends the run.

        The exception is SIGKILL, as from the out-of-memory killer, which is retried up to
        `_MAX_STARTUP_KILLS` consecutive times.
        """
        path = process.spec.path
        status = self.statuses.get(path)
        is_startup_failure = (
            status is None or status.receive_time_seconds < process.start_time_seconds
        )
        failure_count = self._startup_failure_counts[path] + 1 if is_startup_failure else 0
        self._startup_failure_counts[path] = failure_count
        is_retryable_kill = (
            process.exit_status == -signal.SIGKILL and failure_count <= _MAX_STARTUP_KILLS
        )
        if status is None and not is_retryable_kill:
            raise _create_exit_error(process)
        backoff = 1 if is_retryable_kill else min(1 + failure_count, _MAX_RESTART_BACKOFF)
        self._restart_times[path] = time.monotonic() + _STATUS_TIMEOUT_SECONDS * backoff

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        for status in message.status:
            values = {entry.key: entry.value for entry in status.values}
            warning = "" if status.level == DiagnosticStatus.OK else status.message
            if (path := status.name.lstrip("/")) in self.statuses or self._can_store_status(path):
                self.statuses[path] = NodeStatus(values, warning, time.monotonic())

    def _can_store_status(self, node_path: str) -> bool:
        supervised_paths = (process.spec.path for process in self._processes)
        return len(self.statuses) < _MAX_STATUSES or node_path in supervised_paths


def _create_exit_error(process: NodeProcess) -> InputError:
    return InputError(
        f"{process.read_exit_reason()} (node {process.spec.path}, log {process.log_path})"
    )


@contextmanager
def run_fleet(
    fleet: Fleet,
    specs: list[NodeSpec],
    *,
    is_attaching: bool = False,
    report_callback: Callable[[str], None] = _LOGGER.warning,
) -> Iterator[RunningFleet]:
    """Start the nodes in `specs`. On any exit, stop them and remove their shared memory.

    `is_attaching` means that the fleet is already running. Shared memory is then not removed:
    that fleet's nodes keep this process's ports open, and the next client needs them.
    `report_callback` receives a message for each restart of a node.
    """
    with ExitStack() as stack:
        received_signals: list[int] = []
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup
                previous_handler = signal.signal(
                    signal_number, lambda received, _: received_signals.append(received)
                )
                stack.callback(signal.signal, signal_number, previous_handler)
        if not is_attaching:
            initial_files = list_shared_memory_files()
            stack.callback(
                lambda: remove_orphaned_files(list_shared_memory_files() - initial_files)
            )

        os.environ.update(
            prepare_transport_environment(fleet, MONITOR_ROLE if specs else CLIENT_ROLE)
        )
        context = rclpy.Context()
        rclpy.init(args=[], context=context, signal_handler_options=SignalHandlerOptions.NO)
        stack.callback(context.try_shutdown)
        with enforce_profile():
            node = Node(f"ce_monitor_{os.getpid()}", context=context)
        stack.callback(node.destroy_node)

        processes: list[NodeProcess] = []
        stack.callback(stop_processes, processes)
        running_fleet = RunningFleet(node, processes, received_signals, report_callback)
        for spec in compose_detectors(specs):
            environment = prepare_transport_environment(fleet, spec.executable)
            processes.append(NodeProcess(spec, fleet.output, environment))
        yield running_fleet
