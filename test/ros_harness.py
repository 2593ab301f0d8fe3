"""Starts real node processes, and a probe node in the test process that communicates with them."""

import itertools
import os
import posixpath
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions

from ce_core.config.deployment import NodeSpec
from ce_core.detections import Detections
from ce_core.keys import load_key
from ce_ros.calls import Caller
from ce_ros.messages import make_header
from ce_ros.middleware import NO_BUILTIN_TRANSPORTS, PROFILE_VARIABLES
from ce_ros.post import Post
from ce_ros.shared_memory import list_shared_memory_files, remove_orphaned_files

DEFAULT_PREFIX = Path(sys.prefix)
EXECUTABLE_DIRECTORY = DEFAULT_PREFIX / "lib" / "cloud_edge"
JAZZY_PREFIX = DEFAULT_PREFIX / "jazzy"
"""An environment with Python 3.12, NumPy 1 and OpenCV 4."""
_NAMESPACE_COUNTER = itertools.count()

# An unconnected veth pair gives multicast an interface inside the network namespace.
_SINGLE_HOST_SETUP = """
set -e
ip link add ground type veth peer name peer0
ip address add 10.9.0.1/24 dev ground
for link in ground peer0 lo; do ip link set $link up; done
"$@"
"""


def run_in_network_namespace(*command, environment=None, expected_status=0):
    """Run `command` without network access, with the default DDS settings plus `environment`."""
    prefix = ["unshare", "--net", "--map-root-user", "sh", "-c", _SINGLE_HOST_SETUP, "-"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs network namespaces and iproute2")
    removed = {*PROFILE_VARIABLES, *NO_BUILTIN_TRANSPORTS, "ROS_AUTOMATIC_DISCOVERY_RANGE"}
    variables = {name: value for name, value in os.environ.items() if name not in removed}
    variables |= {"PYTHONPATH": str(Path(__file__).parent), **(environment or {})}
    result = subprocess.run(
        [*prefix, *command], env=variables, timeout=120, capture_output=True, text=True
    )
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result


def get_environment(prefix):
    """Each environment's ROS wheels set the library path when their Python starts."""
    if prefix == DEFAULT_PREFIX:
        return dict(os.environ)
    removed = {"_ROS_WHEELS_BOOTSTRAP_COMPLETE", "LD_LIBRARY_PATH", "AMENT_PREFIX_PATH"}
    return {name: value for name, value in os.environ.items() if name not in removed}


def unpack_detections(array, classes):
    """Convert a published Detection2DArray back to `Detections`."""
    boxes = np.zeros((len(array.detections), 4), np.float32)
    scores = np.zeros((len(boxes), len(classes)), np.float32)
    for row, detection in enumerate(array.detections):
        box, centre = detection.bbox, detection.bbox.center.position
        half_size = np.array([box.size_x, box.size_y]) / 2
        boxes[row] = np.array([centre.x, centre.y] * 2) + np.concatenate([-half_size, half_size])
        for result in detection.results:
            scores[row, classes.index(result.hypothesis.class_id)] = result.hypothesis.score
    return Detections(boxes, scores, classes)


class Process:
    def __init__(self, command, log_path, environment, prefix=DEFAULT_PREFIX):
        self._log_path = log_path
        with log_path.open("wb") as stream:
            self.popen = subprocess.Popen(
                command, stdout=stream, stderr=stream, env=get_environment(prefix) | environment
            )

    @property
    def log_text(self):
        return self._log_path.read_text()

    def stop(self):
        self.popen.send_signal(signal.SIGINT)
        try:
            return self.popen.wait(30)
        finally:
            self.popen.kill()


class Probe:
    """Runs nodes in a unique ROS namespace. On exit, asserts that each stops cleanly on SIGINT."""

    def __init__(self, directory):
        self._directory, self._processes = directory, []
        self.namespace = f"/t{os.getpid()}_{next(_NAMESPACE_COUNTER)}"

    def __enter__(self):
        self._initial_shared_memory_files = list_shared_memory_files()
        self._context = rclpy.Context()
        rclpy.init(args=[], context=self._context, signal_handler_options=SignalHandlerOptions.NO)
        self.node = rclpy.create_node("probe", namespace=self.namespace, context=self._context)
        self._executor = SingleThreadedExecutor(context=self._context)
        self._executor.add_node(self.node)
        self.key = load_key()
        self.post = Post(self.node, self.key)
        self._diagnostics = self.collect_messages(DiagnosticArray, "/diagnostics")
        return self

    def __exit__(self, *_):
        exit_results = [
            (process.stop(), process.log_text)
            for process in self._processes
            if process.popen.poll() is None
        ]
        self.node.destroy_node()
        self._context.try_shutdown()
        remove_orphaned_files(list_shared_memory_files() - self._initial_shared_memory_files)
        for status, log in exit_results:
            assert status == 0 and "Traceback" not in log, log

    def start_node(
        self,
        executable,
        parameters=None,
        *,
        namespace="",
        remap=(),
        environment=None,
        prefix=DEFAULT_PREFIX,
    ):
        spec = NodeSpec(executable, f"{executable}{len(self._processes)}", "", parameters or {})
        command = [prefix / "lib" / "cloud_edge" / executable, "--ros-args"]
        for rule in (f"__ns:={self.namespace}/{namespace}".rstrip("/"), *remap):
            command += ["-r", rule]
        if parameters:
            command += ["--params-file", spec.write_parameters(self._directory)]
        self._processes.append(
            Process(command, self._directory / f"{spec.name}.log", environment or {}, prefix)
        )
        return self._processes[-1]

    def collect_messages(self, message_type, topic, *, wait_for_publisher=False):
        received = []
        self.node.create_subscription(message_type, topic, received.append, 1000)
        if wait_for_publisher:
            self.wait_until(lambda: self.node.count_publishers(self.node.resolve_topic_name(topic)))
            self.spin_for(0.3)
        return received

    def create_publisher(self, message_type, topic, qos=100, *, signed=True):
        if signed and hasattr(message_type, "envelope"):
            publisher = self.post.publisher(message_type, topic)
            self.wait_until(lambda: publisher.ready)
        else:
            publisher = self.node.create_publisher(message_type, topic, qos)
            self.wait_until(publisher.get_subscription_count)
        self.spin_for(0.3)  # the subscriber discovers the publisher slightly later
        return publisher

    def call_service(self, service_type, service_name, *, signed=True, **request):
        caller = Caller(self.node, self.key, service_type, service_name)
        self.wait_until(caller.client.service_is_ready)
        signed = signed and hasattr(service_type.Request, "envelope")
        future = (caller.call if signed else caller.client.call_async)(
            service_type.Request(**request)
        )
        self.wait_until(future.done)
        return future.result()

    def create_header(self, frame_id="camera"):
        return make_header(time.time_ns(), frame_id)

    def get_status(self, node_name):
        """The node's latest diagnostic values, with its message under `message`."""
        for message in reversed(self._diagnostics):
            if (status := message.status[0]).name == posixpath.join(self.namespace, node_name):
                return {"message": status.message} | {
                    entry.key: entry.value for entry in status.values
                }
        return {}

    def clear_statuses(self):
        self._diagnostics.clear()

    def wait_until(self, condition, timeout_seconds=60):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline, "\n".join(
                process.log_text for process in self._processes
            )
            self._executor.spin_once(timeout_sec=0.02)

    def spin_for(self, duration_seconds):
        deadline = time.monotonic() + duration_seconds
        self.wait_until(lambda: time.monotonic() > deadline, duration_seconds + 60)
