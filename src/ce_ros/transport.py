"""Fast DDS settings for each process of a fleet. None of them uses multicast."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ce_core.config.fleet import Fleet
from ce_core.config.topology import get_node_hosts
from ce_core.files import write_atomically
from ce_core.output_kinds import TRANSPORT_PROFILE
from ce_core.outputs import check_output_files
from ce_ros.middleware import (
    NO_BUILTIN_TRANSPORTS,
    PROFILE_VARIABLES,
    get_fast_dds_version,
    select_fast_dds,
)

DOMAIN_VARIABLE = "ROS_DOMAIN_ID"

TOOL_ROLE, CLIENT_ROLE, MONITOR_ROLE = "tool", "visitor", "monitor"
"""Roles that can be passed as `executable`.

A tool is a user's program and a client is a `ce` command; both discover every node. A monitor is a
`ce` command that observes the nodes it has started.
"""

_LOOPBACK_ADDRESS = "127.0.0.1"
_SPARE_PARTICIPANTS = 32  # camera drivers and tools, in addition to the fleet's nodes
_GROUND_PARTICIPANTS = 6  # fusion, the policy, a source and three commands
# Size of a publisher's shared-memory segment, all of which is resident. With the default of 0.5 MB,
# most large best-effort images are lost.
_SEGMENT_MEGABYTES = {"detector": 16} | dict.fromkeys(
    ("fusion", "policy", "cloud", "edge", "uav"), 4
)
_IMAGE_SEGMENT_MEGABYTES = 64
_WIRELESS_EXECUTABLES = (
    CLIENT_ROLE,
    "detector",
    "detectors",
    "fusion",
    "policy",
    "cloud",
    "edge",
    "uav",
)

_PROFILE_TEMPLATE = """<?xml version="1.0" encoding="UTF-8"?>
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>memory</transport_id>
      <type>SHM</type>
      <segment_size>{segment}</segment_size>
      <maxMessageSize>{message}</maxMessageSize>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>udp</transport_id>
      <type>UDPv4</type>
      <maxInitialPeersRange>{participants}</maxInitialPeersRange>
      {interfaces}
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="cloud_edge" is_default_profile="true">
    <rtps>{rtps}
      <useBuiltinTransports>false</useBuiltinTransports>
      <userTransports>
        <transport_id>memory</transport_id>
        <transport_id>udp</transport_id>
      </userTransports>
      <builtin>{discovery}
        <metatrafficUnicastLocatorList>{listen}</metatrafficUnicastLocatorList>
        <initialPeersList>{peers}</initialPeersList>
      </builtin>
    </rtps>
  </participant>{endpoints}
</profiles>
"""

# Keep datagrams below the MTU. DDS retransmits a lost datagram, but the loss of one IP fragment
# discards the whole datagram.
_DATAGRAM_LIMIT_XML = """
      <propertiesPolicy><properties><property>
        <name>fastdds.max_message_size</name><value>1400</value>
      </property></properties></propertiesPolicy>"""
_LEASE_ANNOUNCEMENT_XML = """
        <discovery_config>
          <leaseAnnouncement><sec>5</sec><nanosec>0</nanosec></leaseAnnouncement>
        </discovery_config>"""
# A reader detects a loss at the next heartbeat. The default period of 3 s is much longer than the
# fusion deadline.
_HEARTBEAT_TEMPLATE = """
  <publisher profile_name="cloud_edge" is_default_profile="true">
    <times><{tag}><sec>0</sec><nanosec>250000000</nanosec></{tag}></times>
  </publisher>"""
# By major version of Fast DDS. Each version rejects a profile that has the other's tag.
_HEARTBEAT_TAGS = {2: "heartbeatPeriod", 3: "heartbeat_period"}


def prepare_transport_environment(fleet: Fleet, executable: str = TOOL_ROLE) -> dict[str, str]:
    """Write the DDS profiles; return variables that limit DDS to loopback or the fleet's hosts."""
    environment = {} if fleet.domain is None else {DOMAIN_VARIABLE: str(fleet.domain)}
    if fleet.transport == "system":
        return environment
    environment["RMW_IMPLEMENTATION"] = select_fast_dds()
    for role in dict.fromkeys((TOOL_ROLE, CLIENT_ROLE, executable)):
        path, profile = _get_profile_path(fleet, role), _render_profile(fleet, role).encode()
        # An unchanged profile is not rewritten, so that `ce patch` works on a full disk.
        if not path.exists() or path.read_bytes() != profile:
            check_output_files([path], TRANSPORT_PROFILE)
            write_atomically(path, profile)
    return environment | {
        **dict.fromkeys(PROFILE_VARIABLES, str(_get_profile_path(fleet, executable))),
        **NO_BUILTIN_TRANSPORTS,
        # Any other range, and any of the next four variables, would override the profile.
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "SYSTEM_DEFAULT",
        "ROS_LOCALHOST_ONLY": "",
        "ROS_STATIC_PEERS": "",
        "ROS_DISCOVERY_SERVER": "",
        "ROS2_EASY_MODE": "",
    }


def get_domain_id(fleet: Fleet) -> int:
    return int(os.environ.get(DOMAIN_VARIABLE) or 0) if fleet.domain is None else fleet.domain


def get_domain_ports(domain_id: int) -> range:
    """The UDP ports that RTPS assigns to a domain."""
    return range(7400 + 250 * domain_id, 7400 + 250 * (domain_id + 1))


def _get_profile_path(fleet: Fleet, executable: str) -> Path:
    return fleet.output / (
        "fastdds.xml" if executable == TOOL_ROLE else f"parameters/{executable}.xml"
    )


def _render_profile(fleet: Fleet, executable: str) -> str:
    """Return the profile XML. It is identical on hosts with the same major Fast DDS version."""
    segment_bytes = _SEGMENT_MEGABYTES.get(executable, _IMAGE_SEGMENT_MEGABYTES) << 20
    remote_hosts = _filter_remote_hosts(fleet.hosts)
    node_count = len(fleet.views) + len(fleet.uavs) + len(fleet.uavs_by_edge)
    fields = {
        "participants": str(_SPARE_PARTICIPANTS + node_count),
        "interfaces": (
            f"<interfaceWhiteList><address>{_LOOPBACK_ADDRESS}</address></interfaceWhiteList>"
        ),
        "listen": _format_locator(_LOOPBACK_ADDRESS),
        "peers": _format_locator(_LOOPBACK_ADDRESS),
    } | dict.fromkeys(("rtps", "discovery", "endpoints"), "")
    if remote_hosts:
        participant_count = _SPARE_PARTICIPANTS + max(_count_participants(fleet).values())
        fields |= {"participants": str(participant_count), "interfaces": "", "listen": "<locator/>"}
        discovers_all_nodes = executable in (TOOL_ROLE, CLIENT_ROLE)
        peers = (
            map(_format_locator, remote_hosts)
            if discovers_all_nodes
            else _list_peer_locators(fleet, executable)
        )
        fields["peers"] += "".join(peers)
        if executable != TOOL_ROLE:
            fields["rtps"] = f"\n      <participantID>{_SPARE_PARTICIPANTS}</participantID>"
            fields["discovery"] = _LEASE_ANNOUNCEMENT_XML
        if executable in _WIRELESS_EXECUTABLES:
            fields["rtps"] += _DATAGRAM_LIMIT_XML
            fields["endpoints"] = _HEARTBEAT_TEMPLATE.format(
                tag=_HEARTBEAT_TAGS[get_fast_dds_version()]
            )
    return _PROFILE_TEMPLATE.format(segment=segment_bytes, message=segment_bytes // 8, **fields)


def _list_peer_locators(fleet: Fleet, executable: str) -> list[str]:
    """Return the initial peers, to which a node sends discovery announcements while it runs.

    Announcing to a host's whole port range would use more radio bandwidth than the detections. The
    fleet's processes therefore use consecutive participant IDs from `_SPARE_PARTICIPANTS`, and each
    announces itself only to its upstream hosts.
    """
    hosts = get_node_hosts(fleet)
    upstream_by_executable = dict.fromkeys(("detector", "detectors", "edge"), (fleet.ground_host,))
    upstream_hosts: Iterable[str | None] | None
    upstream_hosts = (
        [hosts[edge] for edge in fleet.uavs_by_edge]
        if executable == "uav"
        else upstream_by_executable.get(executable)
    )
    if not _filter_remote_hosts([fleet.ground_host]):
        # The ground station has no routable address, so it must initiate discovery.
        upstream_hosts = fleet.hosts
    # RTPS puts the discovery port of participant N at offset 10 + 2 * N in the domain's range.
    first_port = get_domain_ports(get_domain_id(fleet))[10 + 2 * _SPARE_PARTICIPANTS]
    counts = _count_participants(fleet)
    return [
        _format_locator(host, first_port + 2 * index)
        for host in _filter_remote_hosts(upstream_hosts or ())
        for index in range(counts[host])
    ]


def _count_participants(fleet: Fleet) -> Counter[str | None]:
    """Return the maximum number of the fleet's processes on each host."""
    counts = Counter(view.host or fleet.ground_host for view in fleet.views.values())
    counts.update(get_node_hosts(fleet).values())
    counts.update(dict.fromkeys(fleet.hosts, _GROUND_PARTICIPANTS))
    return counts


def _filter_remote_hosts(hosts: Iterable[str | None]) -> list[str]:
    return sorted(
        {host for host in hosts if host and host != "localhost" and not host.startswith("127.")}
    )


def _format_locator(address: str, port: int = 0) -> str:
    """A locator without a port covers the ports of all participant IDs."""
    port_element = f"<port>{port}</port>" if port else ""
    return f"<locator><udpv4><address>{address}</address>{port_element}</udpv4></locator>"
