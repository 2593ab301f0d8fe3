import ast
import json
import os
import subprocess
import sys
from importlib.metadata import distribution, packages_distributions
from pathlib import Path
from xml.etree import ElementTree

from packaging.requirements import Requirement

from ce_core.config.fleet import Fleet, load_fleet
from ce_detector import BUNDLED_MODEL
from ce_ros.transport import prepare_transport_environment
from ros_harness import JAZZY_PREFIX, get_environment

ROOT = Path(__file__).parents[1]


def test_vision_msgs_has_the_upstream_type_hash():
    path = Path(sys.prefix, "share/vision_msgs/msg/Detection2DArray.json")
    hashes = {
        entry["type_name"]: entry["hash_string"]
        for entry in json.loads(path.read_text())["type_hashes"]
    }
    assert hashes["vision_msgs/msg/Detection2DArray"] == (
        "RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968"
    )


def test_colcon_gets_the_same_libraries_as_pip_without_the_ros_wheels():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    colcon_requirements = {Requirement(line) for line in lines if not line.startswith("#")}
    pip_requirements = map(Requirement, distribution("cloud-edge").requires)
    assert colcon_requirements == {
        requirement
        for requirement in pip_requirements
        if not requirement.name.startswith("ros-") and not requirement.marker
    }


def test_environment_matches_the_lock_file():
    text = (ROOT / "requirements.lock").read_text()
    pins = dict(line.split("==") for line in text.splitlines()[1:])
    assert "://" not in text
    for requirement in map(Requirement, distribution("cloud-edge").requires):
        assert pins[requirement.name] in requirement.specifier
        assert distribution(requirement.name).version == pins[requirement.name]


def test_modules_import_on_python_3_12():
    """Python 3.12 evaluates annotations eagerly, unlike 3.14. That environment has no torch."""
    paths = (path.relative_to(ROOT / "src") for path in ROOT.glob("src/**/[a-z]*.py"))
    script = """
import importlib, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
        print(name)
    except ModuleNotFoundError as error:
        assert not error.name.startswith("ce_"), error
"""
    names = [".".join(path.with_suffix("").parts) for path in paths]
    # Without -P, the project's launch/ directory would be imported as ROS's `launch` package.
    command = [JAZZY_PREFIX / "bin" / "python", "-P", "-c", script, *names]
    imported = subprocess.check_output(command, env=get_environment(JAZZY_PREFIX), text=True)
    assert len(imported.split()) > len(names) / 2


def find_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_package_xml_names_every_imported_ros_package():
    paths = [*ROOT.glob("src/**/*.py"), *ROOT.glob("launch/*.py")]
    imported = {module for path in paths for module in find_imported_modules(path)}
    project_modules = {"cloud_edge", *(path.name for path in (ROOT / "src").iterdir())}
    pip_modules = {
        module
        for module, names in packages_distributions().items()
        if not any(name.replace("_", "-").startswith(("ros-", "cloud-edge")) for name in names)
    }
    # Gazebo's bindings and the benchmark's baseline libraries run in other environments.
    external_modules = {"gz", "google", "ultralytics", "ensemble_boxes"}
    ros_packages = (
        imported - sys.stdlib_module_names - project_modules - pip_modules - external_modules
    )
    manifest = ElementTree.parse(ROOT / "package.xml").getroot()
    declared = {element.text for element in manifest if element.tag in ("depend", "exec_depend")}
    assert {"rclpy", "launch", "vision_msgs"} < ros_packages
    assert ros_packages - declared == set()


def test_bundled_model_is_at_most_15_megabytes():
    assert BUNDLED_MODEL.stat().st_size <= 15e6


def test_example_fleet_loads():
    assert len(load_fleet(ROOT / "config/fleet.yaml").views) == 3


def test_shipped_loopback_profile_equals_the_generated_local_profile(tmp_path):
    fleet = Fleet.model_validate({"views": {"a": {}}, "output": tmp_path})
    written = Path(prepare_transport_environment(fleet)["FASTRTPS_DEFAULT_PROFILES_FILE"])
    assert written.read_text() == (ROOT / "config/loopback.xml").read_text()


def test_make_reports_a_missing_compiler():
    command = ["make", "--always-make", "install", "CXX=no-such-compiler"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode
    assert "no compiler 'no-such-compiler'" in result.stderr


def get_modules_loaded_by(code):
    script = f"import sys\n{code}\nprint(*(k for k, v in sys.modules.items() if v))"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return set(subprocess.check_output([sys.executable, "-c", script], env=environment).split())


def test_cli_entry_point_imports_neither_numpy_nor_torch_nor_rclpy():
    assert not {b"numpy", b"torch", b"rclpy"} & get_modules_loaded_by("import ce_cli.main")


def test_detection_with_a_cached_model_imports_neither_torch_nor_telemetry(detector):
    modules = get_modules_loaded_by(
        "import numpy, ce_detector.node\n"
        "ce_detector.Detector.load()(numpy.zeros((64, 64, 3), 'uint8'))"
    )
    assert b"openvino" in modules
    assert not {b"torch", b"openvino_telemetry"} & modules
