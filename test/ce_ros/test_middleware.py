"""Nodes that could multicast if a check failed run in an isolated network namespace."""

import os
import sys
from pathlib import Path

import pytest

from builders import CE_EXECUTABLE
from ce_core.config.fleet import Fleet
from ce_core.errors import InputError
from ce_ros import transport
from ce_ros.middleware import PROFILE_VARIABLES
from ros_harness import EXECUTABLE_DIRECTORY, run_in_network_namespace

LOOPBACK_PROFILE = Path(__file__).parents[2] / "config" / "loopback.xml"
TWO_HOSTS = {"ground_host": "10.9.0.1", "views": {"a": {"host": "10.9.0.2"}}}

PRINT_UDP_ADDRESSES = """
import psutil, rclpy
from ce_ros.middleware import enforce_profile
rclpy.init()
with enforce_profile():
    node = rclpy.create_node("probe")
print(*(f"{udp.laddr.ip}:{udp.laddr.port}" for udp in psutil.Process().net_connections("udp")))
"""


def get_udp_addresses(environment):
    command = sys.executable, "-c", PRINT_UDP_ADDRESSES
    return run_in_network_namespace(*command, environment=environment).stdout.split()


def make_fleet(output_directory, **settings):
    return Fleet.model_validate(TWO_HOSTS | {"output": output_directory} | settings)


@pytest.mark.parametrize("variable", PROFILE_VARIABLES)
def test_either_variable_keeps_a_node_on_loopback(variable):
    addresses = get_udp_addresses({variable: str(LOOPBACK_PROFILE)})
    assert {address.partition(":")[0] for address in addresses} == {"127.0.0.1"}


def test_multi_host_profile_is_applied_and_named_in_both_variables(tmp_path):
    environment = transport.prepare_transport_environment(
        make_fleet(tmp_path, domain=0), "detector"
    )
    assert {environment[name] for name in PROFILE_VARIABLES} == {
        str(tmp_path / "parameters" / "detector.xml")
    }
    ports = {address.partition(":")[2] for address in get_udp_addresses(environment)}
    assert "7474" in ports  # participant 32
    assert "7400" not in ports  # multicast discovery


@pytest.mark.parametrize(("version", "tag"), [(2, "heartbeatPeriod"), (3, "heartbeat_period")])
def test_heartbeat_tag_follows_the_fast_dds_version(version, tag, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "get_fast_dds_version", lambda: version)
    environment = transport.prepare_transport_environment(make_fleet(tmp_path), "detector")
    assert f"<times><{tag}>" in Path(environment[PROFILE_VARIABLES[0]]).read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("<profiles>", "no element found"),
        (LOOPBACK_PROFILE.read_text().replace("<rtps>", "<rtps><unknown/>"), "cannot apply"),
    ],
    ids=["missing", "malformed", "rejected"],
)
def test_unusable_profile_stops_the_node(content, cause, tmp_path):
    path = tmp_path / "profile.xml"
    if content:
        path.write_text(content)
    environment = {PROFILE_VARIABLES[0]: str(path)}
    result = run_in_network_namespace(
        EXECUTABLE_DIRECTORY / "source", environment=environment, expected_status=1
    )
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"error: {path}: ") and cause in line


def test_unresolved_host_name_stops_the_fleet(tmp_path):
    (path := tmp_path / "fleet.yaml").write_text("ground_host: ground.invalid\nviews: {a: {}}")
    result = run_in_network_namespace(CE_EXECUTABLE, "patch", "list", path, expected_status=1)
    assert "cannot apply this transport profile" in result.stderr.splitlines()[-1]


def test_users_rmw_implementation_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_cyclonedds_cpp")
    with pytest.raises(InputError, match=r"=rmw_cyclonedds_cpp cannot .* `transport: system`"):
        transport.prepare_transport_environment(make_fleet(tmp_path))
    assert transport.prepare_transport_environment(make_fleet(tmp_path, transport="system")) == {}

    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_fastrtps_dynamic_cpp")
    local_fleet = Fleet.model_validate({"views": {"a": {}}, "output": tmp_path})
    environment = transport.prepare_transport_environment(local_fleet)
    assert environment["RMW_IMPLEMENTATION"] == "rmw_fastrtps_dynamic_cpp"


@pytest.mark.nodes
def test_log_names_the_middleware_and_domain_when_no_camera_is_discovered(probe, detector):
    process = probe.start_node("detector")
    probe.wait_until(lambda: "publishers: none" in process.log_text)
    assert f"uses rmw_fastrtps_cpp in domain {os.environ['ROS_DOMAIN_ID']}," in process.log_text
    assert "same RMW_IMPLEMENTATION" in process.log_text
