"""Recovery from SIGKILL at seeded random times, and from a full disk."""

import itertools
import json
import multiprocessing
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil
import pytest
import yaml
from cloud_edge import srv

from builders import CE_EXECUTABLE, make_detections, save_image, write_views
from ce_core.drawing import encode_drawing
from ce_core.formats.model_file import Model
from ce_core.formats.object_map import OBJECTS_FILE_NAME, ObjectMap
from ce_core.formats.patch_file import COLOUR_MATRIX_KEY, STATISTICS_PATCH_TYPE, Patch
from ce_core.formats.tensor_file import read_kind, read_tensors
from ce_core.protocols import PatchReport
from ce_data.datasets.coco import CocoImage, create_coco_document
from ce_detector import BUNDLED_MODEL
from ce_detector.patching.store import PatchStore
from ce_policy.run_log import RunLog
from ce_ros.calls import Caller
from flights import generate_flight_messages, write_bag
from ros_harness import Process

VIEWS = "a", "b", "c"


def load_stored_files(directory):
    """Load every stored file and count them by kind. A truncated file raises an error."""
    counts = Counter()
    for path in directory.rglob("*"):
        if path.suffix == ".safetensors":
            read_tensors(path, kind := read_kind(path))
            counts[kind] += 1
        elif path.suffix == ".xlsx":
            counts["run_log"] += bool(RunLog.load(path))
        elif path.name == OBJECTS_FILE_NAME:
            counts["map"] += bool(ObjectMap.load(path))
    return counts


def create_gain_patch(model, index):
    gain = np.eye(3, 4) * (1 + index / 1e6)
    return Patch(
        STATISTICS_PATCH_TYPE, model.base_id, model.base_backbone_id, {COLOUR_MATRIX_KEY: gain}
    )


def list_processes(command):
    """The descendants of `command` by kind. A detector's child processes count as trainers."""
    processes = {}
    for child in psutil.Process(command.popen.pid).children(recursive=True):
        with suppress(psutil.Error, IndexError):
            arguments = child.cmdline()
            if "resource_tracker" not in arguments[-1]:
                kind = (
                    arguments[2].replace(".node", "").removeprefix("ce_")
                    if arguments[1] == "-m"
                    else ""
                )
                processes.setdefault(kind or "trainer", []).append(child)
    return processes


def kill_random_process(command, rng, kill_counts):
    """Kill a random process of the kind that has been killed least often."""
    if processes := list_processes(command):
        kind = min(rng.sample(sorted(processes), len(processes)), key=kill_counts.__getitem__)
        with suppress(psutil.NoSuchProcess):
            rng.choice(processes[kind]).kill()
            kill_counts[kind] += 1


def write_files_forever(directory, has_written):
    model, run_log = Model.load(BUNDLED_MODEL), RunLog()
    store = PatchStore(directory, model)
    for index in itertools.count():
        store.add_patch(patch := create_gain_patch(model, index))
        store.revert_patches([patch.id] * (index % 2))
        run_log.record_report(index, PatchReport("a", index, "", "", True, ""))
        run_log.save(directory / "result.xlsx")
        ObjectMap((), (), {"a": np.zeros((500, 3))}).save(directory)
        model.save(directory / "model.safetensors")
        has_written.set()


def test_killed_writer_leaves_only_complete_files(tmp_path, full):
    rng, context = random.Random(0), multiprocessing.get_context("fork")
    for _ in range(100 if full else 12):
        writer = context.Process(
            target=write_files_forever, args=(tmp_path, has_written := context.Event())
        )
        writer.start()
        assert has_written.wait(60)
        time.sleep(rng.uniform(0, 0.15))
        writer.kill()
        writer.join()
        assert load_stored_files(tmp_path).keys() == {"detector", "patch", "run_log", "map"}
        assert PatchStore(tmp_path, Model.load(BUNDLED_MODEL)).restore_model().patches


@pytest.mark.nodes
def test_fleet_recovers_from_kills_while_patches_are_applied(
    detector, airports, probe, tmp_path, full
):
    image_directories = write_views(tmp_path / "images", airports, VIEWS, hazy_view="c")
    views = {view: {"folder": str(directory)} for view, directory in image_directories.items()}
    (fleet := tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"views": views}))
    rng, kill_counts, patch_indices = random.Random(1), Counter(), itertools.count()
    callers = {
        view: Caller(probe.node, probe.key, srv.ApplyPatch, f"/{view}/detector/apply_patch")
        for view in VIEWS
    }

    def apply_patch(view):
        patch = create_gain_patch(detector.model, next(patch_indices))
        return patch, callers[view].call(srv.ApplyPatch.Request(data=patch.encode()))

    def get_count(node, key):
        return int(probe.get_status(f"/{node}").get(key, 0))

    fleet_process = Process([CE_EXECUTABLE, "up", fleet], tmp_path / "up.log", {})
    try:
        probe.wait_until(
            lambda: get_count("fusion", "scenes") and get_count("a/detector", "frames"), 120
        )
        while kill_counts.total() < (60 if full else 5):
            deadline = time.monotonic() + rng.uniform(0, 8 if full else 3)
            while time.monotonic() < deadline:
                call = apply_patch(rng.choice("ab"))[1]
                probe.spin_for(rng.uniform(0, 0.3))
                call.cancel()
            kill_random_process(fleet_process, rng, kill_counts)

        probe.spin_for(5)
        probe.clear_statuses()
        probe.wait_until(lambda: get_count("policy", "round") > 1, 120)
        for view in VIEWS:
            frame_count = get_count(node := f"{view}/detector", "frames")
            probe.wait_until(lambda: get_count(node, "frames") > frame_count + 2, 120)  # noqa: B023
        describe_service = srv.DescribeModel, "/a/detector/describe_model"
        probe.wait_until(lambda: not probe.call_service(*describe_service).changing)
        patch, _ = apply_patch("a")
        probe.wait_until(lambda: patch.id in probe.call_service(*describe_service).patches)
    finally:
        status = fleet_process.stop()
    assert status == 0, fleet_process.log_text
    assert load_stored_files(tmp_path / "out").keys() >= {"patch", "run_log"}
    assert not any("Traceback" in log.read_text() for log in (tmp_path / "out/logs").iterdir())
    print(f"\n{dict(kill_counts)}; {dict(load_stored_files(tmp_path / 'out'))}")


@pytest.mark.full
def test_pruning_reaches_its_goal_despite_kills(classifier, stripes, tmp_path):
    """The short variant is in test_prune.py."""
    rng, kill_counts = random.Random(2), Counter()
    for index in itertools.takewhile(lambda _: kill_counts.total() < 40, itertools.count()):
        options = "--ratio", 0.6, "--uavs", 2, "--edges", 2, "--deadline", 36, "--minutes", 1.5
        output_path = tmp_path / f"{index}.safetensors"
        command = [
            CE_EXECUTABLE,
            "prune",
            classifier,
            stripes,
            "--val",
            stripes,
            "--out",
            output_path,
            *options,
        ]
        process = Process([*map(str, command), "--json"], tmp_path / f"{index}.log", {})
        try:
            while kill_counts.total() < 40 and process.popen.poll() is None:
                time.sleep(rng.uniform(1, 14))
                with suppress(psutil.NoSuchProcess):
                    kill_random_process(process, rng, kill_counts)
                with suppress(FileNotFoundError):  # A finished run deletes its files.
                    load_stored_files(tmp_path)
            assert process.popen.wait(400) == 0, process.log_text
        finally:
            process.popen.send_signal(signal.SIGINT)
        result = json.loads(process.log_text.splitlines()[-1])
        assert result["goal_met"] and read_kind(output_path) == "classifier"
    print(f"\n{dict(kill_counts)} in {index + 1} runs")


def test_patch_is_reverted_without_writing_a_file(detector, tmp_path, monkeypatch):
    store, patch = PatchStore(tmp_path, detector.model), create_gain_patch(detector.model, 1)
    store.add_patch(patch)
    monkeypatch.delattr("ce_core.formats.tensor_file.write_atomically")
    store.revert_patches([patch.id])
    assert not store.restore_model().patches and store.find_patch(patch.id).id == patch.id


FULL_DISK_SCRIPT = """
set -e
mount -t tmpfs -o size=16m disk "$DISK"
cp -r "$ORIGINAL"/. "$DISK"
cat /dev/zero >"$DISK/filler" 2>/dev/null || true
"$@" && exit 9
rm "$DISK/filler"
diff -r "$ORIGINAL" "$DISK" | grep -v "^Only in $DISK" && exit 8
[ -z "$(find "$DISK" -name '*.partial')" ]
"""


@pytest.mark.parametrize(
    "command",
    [
        "patch apply MODEL ORIGINAL/patch --out DISK/old.safetensors",
        "detect ORIGINAL/images --out DISK/old.json",
        "detect ORIGINAL/images --draw DISK/drawings",
        "generate DISK/new --scenes 1 --size 320",
        "up DISK/fleet.yaml",
        "replay BAG --lockstep --out DISK/run",
        "cache detect ORIGINAL/images",
    ],
)
def test_full_disk_gives_a_one_line_error_and_corrupts_no_file(
    detector, airport, tmp_path, command
):
    original, disk, bag = tmp_path / "original", tmp_path / "disk", tmp_path / "bag"
    disk.mkdir()
    save_image(original / "images/1.jpg", airport.image[:256, :256])
    (original / "drawings").mkdir()
    (original / "drawings/1.jpg").write_bytes(
        encode_drawing(airport.image[:64, :64], make_detections())
    )
    create_gain_patch(detector.model, 1).save(original / "patch")
    detector.model.with_patch(create_gain_patch(detector.model, 2)).save(
        original / "old.safetensors"
    )
    empty_image = CocoImage("1.jpg", 8, 8, np.zeros((0, 4)), np.zeros(0))
    (original / "old.json").write_text(
        json.dumps(create_coco_document(detector.classes, [empty_image]))
    )
    (original / "fleet.yaml").write_text("views: {a: {folder: images}}")
    if "BAG" in command:
        write_bag(bag, generate_flight_messages(airport, duration_seconds=1))
    for name, path in {
        "MODEL": BUNDLED_MODEL,
        "ORIGINAL": original,
        "DISK": disk,
        "BAG": bag,
    }.items():
        command = command.replace(name, str(path))
    cache_environment = [f"XDG_CACHE_HOME={disk}"] * command.startswith("cache")
    unshare_command = [
        "unshare",
        "--mount",
        "--map-root-user",
        "env",
        f"DISK={disk}",
        f"ORIGINAL={original}",
    ]
    if subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    arguments = [
        *unshare_command,
        *cache_environment,
        "sh",
        "-c",
        FULL_DISK_SCRIPT,
        "-",
        CE_EXECUTABLE,
        *command.split()[len(cache_environment) :],
    ]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "Traceback" not in result.stderr, (
        result.stdout + result.stderr
    )
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith(f"error: {disk}/") and last_line.endswith("No space left on device")
