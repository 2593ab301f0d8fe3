"""Runs a node process: initialisation, signal handling, spinning and shutdown."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor, ParameterType
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions
from rclpy.timer import Timer

from ce_core.errors import InputError, format_error
from ce_ros.middleware import enforce_profile

PARENT_PID_VARIABLE = "CLOUD_EDGE_PARENT"
"""Environment variable with the parent's PID. The node exits when that process has exited."""


def run_node(
    create_node: Callable[[], Node],
    get_composed_nodes: Callable[[Any], Iterable[Node]] = lambda node: (),
) -> None:
    """Spin the node. Exit with 0 on SIGINT or SIGTERM, and with 1 and one line on invalid input.

    `get_composed_nodes` returns the additional nodes that the node has created in this process.
    """
    # rclpy's signal handlers shut down the context while threads still publish, so these handlers
    # only record the signal.
    received_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda received, _: received_signals.append(received))
    parent_pid = os.environ.get(PARENT_PID_VARIABLE)
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node = None
    try:
        with enforce_profile():
            node = create_node()
        # Single-threaded: the multi-threaded executor drops simulated-time ticks.
        executor = SingleThreadedExecutor()
        for hosted_node in (node, *get_composed_nodes(node)):
            # rclpy declares it writable, which lets any client stop the node's clock.
            descriptor = ParameterDescriptor(type=ParameterType.PARAMETER_BOOL, read_only=True)
            hosted_node.set_descriptor("use_sim_time", descriptor)
            executor.add_node(hosted_node)
        while not received_signals and parent_pid in (None, str(os.getppid())):
            executor.spin_once(timeout_sec=0.1)
    except (InputError, OSError) as error:
        sys.exit(f"error: {format_error(error)}")
    finally:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(
                signal_number, signal.SIG_IGN
            )  # ros2 launch sends the terminal's signal again
        if node is not None:
            node.destroy_node()
        rclpy.try_shutdown()


def get_process_start_time() -> float:
    """Return the process start on the monotonic clock. Imports can finish many seconds later."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - age


def create_periodic_timer(node: Node, period_seconds: float, callback: Callable[[], None]) -> Timer:
    """Create a steady-clock timer, which keeps running when simulated time pauses or jumps."""
    return node.create_timer(
        period_seconds, callback, clock=Clock(clock_type=ClockType.STEADY_TIME)
    )
