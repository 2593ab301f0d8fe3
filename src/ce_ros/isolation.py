"""Reserves a DDS domain for a run that must not exchange messages with any other fleet."""

import errno
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ce_core.errors import InputError
from ce_ros.middleware import select_fast_dds
from ce_ros.transport import DOMAIN_VARIABLE, get_domain_ports

ISOLATED_DOMAINS = range(215, 232)
"""Their ports are above Linux's ephemeral range, and ROS recommends 0 to 101 for other uses."""


@contextmanager
def isolate_domain(
    requested_domain: int | None = None,
    report_callback: Callable[[str], None] = lambda text: None,
) -> Iterator[int]:
    """Sets ROS_DOMAIN_ID, within the block, to a domain that nothing else on this machine uses.

    A `requested_domain` is used unchanged, even if it is in use. Fleets that run in the block
    must have `domain=None`, so that they inherit the variable.
    """
    select_fast_dds()  # Fail before the run does any work.
    previous_value = os.environ.get(DOMAIN_VARIABLE)
    with socket.socket(socket.AF_UNIX) as lock:
        domain = _reserve_domain(lock) if requested_domain is None else requested_domain
        report_callback(f"DDS domain {domain}; to watch the run: {DOMAIN_VARIABLE}={domain} rviz2")
        os.environ[DOMAIN_VARIABLE] = str(domain)
        try:
            yield domain
        finally:
            del os.environ[DOMAIN_VARIABLE]
            if previous_value is not None:
                os.environ[DOMAIN_VARIABLE] = previous_value


def _reserve_domain(lock: socket.socket) -> int:
    """Binds `lock` to the domain's name in the abstract socket namespace. Like the domain's ports,
    that name is shared by all users, and the kernel releases it when the process ends."""
    bound_ports = _read_bound_udp_ports()
    for domain in ISOLATED_DOMAINS:
        is_users_domain = os.environ.get(DOMAIN_VARIABLE) == str(domain)
        if is_users_domain or not bound_ports.isdisjoint(get_domain_ports(domain)):
            continue
        try:
            lock.bind(f"\0cloud_edge/domain/{domain}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return domain
    raise InputError(
        f"DDS domains {ISOLATED_DOMAINS[0]} to {ISOLATED_DOMAINS[-1]} are all in use; "
        "stop another run or a tool that watches one"
    )


def _read_bound_udp_ports() -> set[int]:
    rows = Path("/proc/net/udp").read_text().splitlines()[1:]
    return {int(row.split()[1].rpartition(":")[2], 16) for row in rows}
