"""A multi-host fleet as in docs/how-to/fleet.md, with 10% packet loss and 100 ms one-way delay."""

import json
import re
import shutil
import time

import pytest
import yaml

from builders import CE_EXECUTABLE, save_image, write_views
from ce_core.keys import load_key
from ce_policy.run_log import RunLog
from ce_sim.airport import generate_airport
from radio import LossyNetwork

DRONES, RATE_HZ = ("a", "b", "c"), 2
PARTITION_SECONDS = 30


def deploy_fleet(network, fleet):
    """Copy the fleet file and the key to every host."""
    fleet |= {"ground_host": network.hosts["ground"].address}
    for host in network.hosts.values():
        (host.directory / "fleet.yaml").write_text(yaml.safe_dump(fleet))
        (host.directory / "home/cloud_edge").mkdir(parents=True)
        shutil.copy(load_key().path, host.directory / "home/cloud_edge")


def start_fleet(network, image_directories):
    views = {
        view: {"host": network.hosts[view].address, "folder": str(image_directories[view])}
        for view in DRONES
    }
    deploy_fleet(network, {"views": views, "source": {"rate": RATE_HZ}, "detector": {"threads": 1}})
    return {
        name: host.start_process(CE_EXECUTABLE, "up", host.directory / "fleet.yaml")
        for name, host in network.hosts.items()
    }


def parse_scene_counts(ground):
    return [int(count) for count in re.findall(r"(\d+) scenes fused", ground.log_text)]


def parse_frame_rates(process, view):
    """The frame rate of `view` in each status table that `process` printed; 0 if not active."""
    rows = re.findall(rf"^ *{view} +(\w+) +([\d.]*)", process.log_text, re.MULTILINE)
    return [float(rate) if state == "active" else 0.0 for state, rate in rows]


@pytest.mark.nodes
def test_detection_continues_during_a_partition_and_patching_resumes_after_it(
    detector, airports, tmp_path
):
    image_directories = write_views(tmp_path / "images", airports, DRONES, hazy_view="c")
    with LossyNetwork(
        tmp_path, ["ground", *DRONES], loss_probability=0.1, delay_seconds=0.1
    ) as network:
        processes = start_fleet(network, image_directories)
        ground = processes["ground"]
        log_path = network.hosts["c"].directory / "out/logs/c.detector.log"
        network.wait_until(
            lambda: re.search(r"^ *c .*(statistics|sensor|class)", ground.log_text, re.M), 180
        )

        # The request has been sent, so its report is likely to be lost in the partition.
        network.disconnected_hosts = set(DRONES)
        time.sleep(PARTITION_SECONDS - 10)
        table_counts = {view: len(parse_frame_rates(processes[view], view)) for view in DRONES}
        time.sleep(10)
        # The send queues are full by now, and must not block the frames. The rate itself depends
        # on the machine: an overloaded view halves it while it trains a patch.
        network.wait_until(
            lambda: all(
                any(parse_frame_rates(processes[view], view)[table_counts[view] :])
                for view in DRONES
            ),
            120,
        )
        network.disconnected_hosts, stalled_scene_count = set(), parse_scene_counts(ground)[-1]

        def load_reports():
            return RunLog.load(network.hosts["ground"].directory / "out/result.xlsx").patches

        network.wait_until(lambda: parse_scene_counts(ground)[-1] > stalled_scene_count + 10, 60)
        network.wait_until(lambda: all(parse_frame_rates(ground, view)[-1] for view in DRONES), 30)
        network.wait_until(lambda: any(patch.accepted for patch in load_reports()), 300)
        actions = [patch.action for patch in load_reports() if patch.action]
        assert len(actions) == len(set(actions))
        assert {patch.view for patch in load_reports() if patch.accepted} == {"c"}
        ground_host = network.hosts["ground"]
        command = ground_host.start_process(
            CE_EXECUTABLE, "patch", "revert", ground_host.directory / "fleet.yaml", "--view", "c"
        )
        assert command.popen.wait(120) == 0, command.log_text
        assert "reverted by an operator" in log_path.read_text()
        assert not network.unroutable_packet_count
    assert [process.popen.returncode for process in processes.values()] == [0] * 4


@pytest.mark.full
def test_a_pruning_run_completes(classifier, stripes, tmp_path):
    with LossyNetwork(
        tmp_path, ["ground", "edge", "a", "b"], loss_probability=0.1, delay_seconds=0.1
    ) as network:
        addresses = {name: {"host": host.address} for name, host in network.hosts.items()}
        topology = {
            "edges": {"hill": addresses["edge"]},
            "uavs": {"a": addresses["a"], "b": addresses["b"]},
        }
        goal = {"ratio": 0.2, "minutes": 0.1, "tuning": False, "sample": 1, "quorum": 1}
        data = {"data": str(stripes), "val": str(stripes), "deadline": 240}
        deploy_fleet(network, {"model": str(classifier), "pruning": topology | goal | data})
        for host in reversed(network.hosts.values()):
            cloud = host.start_process(
                CE_EXECUTABLE, "prune", "--fleet", host.directory / "fleet.yaml"
            )
        network.wait_until(lambda: cloud.popen.poll() is not None, 500)
    assert cloud.popen.returncode == 0, cloud.log_text
    result = json.loads((tmp_path / "ground/out/pruning/cloud/result.json").read_text())
    assert result["filters_pruned"] >= 0.2 and result["accuracy"] > 0.8
    assert all(network.received_bytes[uav] > classifier.stat().st_size for uav in "ab")
    assert not network.unroutable_packet_count
    print(f"{result['rounds']} rounds in {result['seconds']:.0f} s; missed: {result['missed']}")


@pytest.mark.full
@pytest.mark.parametrize("loss", [0, 0.1])
def test_uplink_is_a_small_fraction_of_the_jpeg_stream(detector, tmp_path, loss):
    frames = [
        save_image(tmp_path / f"images/{seed}.jpg", generate_airport(seed).image)
        for seed in range(20)
    ]
    jpeg_byte_rate = RATE_HZ * sum(frame.stat().st_size for frame in frames) / len(frames)
    with LossyNetwork(
        tmp_path, ["ground", *DRONES], loss_probability=loss, delay_seconds=0.1
    ) as network:
        processes = start_fleet(network, dict.fromkeys(DRONES, tmp_path / "images"))
        network.wait_until(lambda: sum(parse_scene_counts(processes["ground"])[-1:]) > 10, 90)
        network.sent_bytes.clear()
        network.received_bytes.clear()
        table_count = len(parse_scene_counts(processes["ground"]))
        time.sleep(30)
        uplink_byte_rate = network.sent_bytes["a"] / 30
        downlink_byte_rate = network.received_bytes["a"] / 30
        scene_counts = parse_scene_counts(processes["ground"])[table_count - 1 :]
    print(f"\n{uplink_byte_rate:.0f} B/s up, {downlink_byte_rate:.0f} down")
    print(f"JPEG {jpeg_byte_rate:.0f} B/s; scenes {scene_counts}")
    assert scene_counts[-1] - scene_counts[0] > 0.9 * RATE_HZ * 10 * (len(scene_counts) - 1)
    assert uplink_byte_rate < 0.02 * jpeg_byte_rate
