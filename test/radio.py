"""Virtual hosts in separate network namespaces, connected by a link with packet loss and delay."""

import os
import random
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, deque

import pytest

from ros_harness import Process

# Keeps a host's namespaces alive, and sends the file descriptor of its TUN device to the test.
_NAMESPACE_SCRIPT = """
import fcntl, os, socket, struct, subprocess, sys
link = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(link, 0x400454CA, struct.pack("16sH", b"radio", 0x1001))  # TUNSETIFF, no packet info
subprocess.run(
    f"mount -t tmpfs memory /dev/shm && ip address add {sys.argv[1]}/24 dev radio && "
    "ip link set radio up txqueuelen 5000 && ip link set lo up", shell=True, check=True)
socket.send_fds(channel := socket.socket(fileno=0), [b"."], [link])
channel.recv(1)
"""


class VirtualHost:
    """A host with private shared memory, ROS_HOME and fleet directory."""

    def __init__(self, address, directory):
        self.address, self.directory, self.processes = address, directory, []
        directory.mkdir()
        self._control_socket, child_socket = socket.socketpair()
        unshare = ["unshare", "--net", "--mount", "--map-root-user"]
        with child_socket:
            command = [*unshare, sys.executable, "-c", _NAMESPACE_SCRIPT, address]
            self._namespace_process = subprocess.Popen(command, stdin=child_socket)
        descriptors = socket.recv_fds(self._control_socket, 1, 1)[1]
        if not descriptors:
            pytest.skip("needs network namespaces, /dev/net/tun and iproute2")
        self.tun_descriptor = descriptors[0]

    def start_process(self, *command):
        process_id = self._namespace_process.pid
        nsenter = ["nsenter", "-t", process_id, "-U", "-n", "-m", "--preserve-credentials"]
        log_path = self.directory / f"{len(self.processes)}.log"
        environment = {"ROS_HOME": str(self.directory / "home"), "COLUMNS": "200"}
        self.processes.append(Process(list(map(str, [*nsenter, *command])), log_path, environment))
        return self.processes[-1]

    def close(self):
        for process in self.processes:
            process.stop()
        os.close(self.tun_descriptor)
        self._control_socket.close()
        self._namespace_process.wait()


class LossyNetwork:
    """Drops each packet with `loss_probability`, and delays the others by `delay_seconds`.

    Hosts in `disconnected_hosts` neither send nor receive.
    """

    def __init__(self, directory, host_names, loss_probability=0.0, delay_seconds=0.0):
        if not shutil.which("unshare"):
            pytest.skip("needs network namespaces")
        self.hosts = {
            name: VirtualHost(f"10.9.0.{index}", directory / name)
            for index, name in enumerate(host_names, 1)
        }
        self.loss_probability, self.delay_seconds = loss_probability, delay_seconds
        self.disconnected_hosts = set()
        self.sent_bytes, self.received_bytes = Counter(), Counter()
        """By host name, including the IP headers."""
        self.unroutable_packet_count = 0
        """Packets addressed to no host, such as multicast."""
        self._is_running, self._thread = True, threading.Thread(target=self._relay_packets)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        for process in (process for host in self.hosts.values() for process in host.processes):
            process.popen.send_signal(signal.SIGINT)
        self._is_running = False
        self._thread.join()
        for host in self.hosts.values():
            host.close()

    def wait_until(self, condition, timeout_seconds):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            logs = (
                process.log_text[-1500:]
                for host in self.hosts.values()
                for process in host.processes
            )
            assert time.monotonic() < deadline, "\n".join(logs)
            time.sleep(0.25)

    def _relay_packets(self):
        senders = {host.tun_descriptor: name for name, host in self.hosts.items()}
        receivers = {socket.inet_aton(host.address): name for name, host in self.hosts.items()}
        rng, delayed_packets = random.Random(0), deque()
        while self._is_running:
            timeout_seconds = delayed_packets[0][0] - time.monotonic() if delayed_packets else 0.1
            for descriptor in select.select(senders, [], [], max(timeout_seconds, 0))[0]:
                if (packet := os.read(descriptor, 2048))[0] >> 4 != 4:
                    continue  # IPv6 packets come from the kernel, not from the nodes.
                sender, receiver = senders[descriptor], receivers.get(packet[16:20])
                self.sent_bytes[sender] += len(packet)
                self.unroutable_packet_count += receiver is None
                if receiver and not self.disconnected_hosts & {sender, receiver}:
                    self.received_bytes[receiver] += len(packet)
                    if rng.random() >= self.loss_probability:
                        delayed_packets.append(
                            (time.monotonic() + self.delay_seconds, receiver, packet)
                        )
            while delayed_packets and delayed_packets[0][0] <= time.monotonic():
                _, receiver, packet = delayed_packets.popleft()
                os.write(self.hosts[receiver].tun_descriptor, packet)
