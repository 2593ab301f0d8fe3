import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# The tests start hundreds of Python processes, which would each compile the sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
_TEMPORARY_DIRECTORY = Path(tempfile.mkdtemp(prefix="cloud_edge_test_"))
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
os.environ.update(
    FASTRTPS_DEFAULT_PROFILES_FILE=str(Path(__file__).parents[1] / "config" / "loopback.xml"),
    ROS_AUTOMATIC_DISCOVERY_RANGE="SYSTEM_DEFAULT",
    ROS_DOMAIN_ID=str(1 + os.getpid() % 49),
    ROS_PYTHON_CHECK_FIELDS="1",
    ROS_HOME=str(_TEMPORARY_DIRECTORY / "ros"),
    XDG_CACHE_HOME=str(_TEMPORARY_DIRECTORY / "cache"),
)
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="Also run the tests marked `full`, and the long variants.",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture
def full(request):
    return request.config.getoption("full")


def pytest_unconfigure():
    shutil.rmtree(_TEMPORARY_DIRECTORY)


@pytest.fixture(scope="session")
def detector():
    from ce_detector import Detector

    return Detector.load(device="cpu")


@pytest.fixture(scope="session")
def airport():
    from ce_sim.airport import generate_airport

    return generate_airport(2_000_000, 640, aircraft=8)


@pytest.fixture(scope="session")
def airports(tmp_path_factory):
    """A COCO directory of scenes that are not in the bundled model's training set."""
    from ce_sim.export import write_airports

    directory = tmp_path_factory.mktemp("airports")
    write_airports(directory, range(2_000_100, 2_000_148), 640)
    return directory


@pytest.fixture
def probe(tmp_path):
    from ros_harness import Probe

    with Probe(tmp_path) as active_probe:
        yield active_probe


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """A classification data set with one directory per class, and train and test splits."""
    from builders import write_stripe_dataset

    directory = tmp_path_factory.mktemp("stripes")
    write_stripe_dataset(directory / "train", 50, seed=0)
    write_stripe_dataset(directory / "test", 15, seed=1)
    return directory


@pytest.fixture(scope="session")
def classifier(stripes, tmp_path_factory):
    """The path of an AlexNet trained on the `stripes` data set."""
    from builders import run_ce

    path = tmp_path_factory.mktemp("classifier") / "alexnet.safetensors"
    run_ce("train", stripes, "--out", path, "--arch", "alexnet", "--steps", 40, "--batch-size", 24)
    return path
