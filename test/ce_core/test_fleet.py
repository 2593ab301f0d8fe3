import pytest
import yaml

from ce_core.config.deployment import create_node_specs
from ce_core.errors import InputError
from samples import FLEET_YAML, load_fleet_text


def test_fleet_file_configures_every_node(tmp_path):
    fleet = load_fleet_text(tmp_path, FLEET_YAML)
    specs = {
        spec.path: spec for spec in create_node_specs(fleet, list(fleet.views), include_ground=True)
    }
    detectors = [f"{view}/detector" for view in ("no", "east", "mast", "plain")]
    assert list(specs) == [*detectors, "source_east", "fusion", "policy"]
    assert specs["no/detector"].remappings == {"image": "/cam/image_raw"}
    assert {specs[path].parameters["model"] for path in detectors} == {
        str(tmp_path / "models/m.safetensors")
    }
    assert specs["source_east"].parameters["view.east.folder"] == str(tmp_path / "east images")
    document = yaml.safe_load(specs["fusion"].write_parameters(tmp_path).read_text())
    fusion = document["/**"]["ros__parameters"]
    assert (fusion["deadline"], fusion["view.east.rotation"]) == (2, 90)
    assert fusion["view.mast.homography"] == [2, 0, 0, 0, 2, 0, 0, 0, 1]


def test_drone_and_ground_station_start_only_their_own_nodes(tmp_path):
    fleet = load_fleet_text(tmp_path, FLEET_YAML)
    assert [spec.executable for spec in create_node_specs(fleet, ["no"], include_ground=False)] == [
        "detector"
    ]
    assert [spec.executable for spec in create_node_specs(fleet, [], include_ground=True)] == [
        "fusion",
        "policy",
    ]
    with pytest.raises(InputError, match="no view 'west'"):
        create_node_specs(fleet, ["west"], include_ground=False)


@pytest.mark.parametrize("null_value", ["", "~", "null"])
def test_null_value_selects_the_default(tmp_path, null_value):
    text = (
        f"model: {null_value}\nground_host: {null_value}\nviews:\n  a:\n    topic: {null_value}\n"
    )
    assert load_fleet_text(tmp_path, text) == load_fleet_text(tmp_path, "views: {a: {}}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(tmp_path, encoding):
    assert load_fleet_text(tmp_path, FLEET_YAML.replace("\n", "\r\n"), encoding) == load_fleet_text(
        tmp_path, FLEET_YAML
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("deadline", "dedline", ":11: fusion.dedline: unknown key; the nearest is deadline"),
        ("weight", "wieght", ":8: views.mast.wieght: unknown key; the nearest is weight"),
        ("views", "Views", ":2: Views: unknown key; the nearest is views"),
        ("plain", "mast", ":9: duplicate key mast"),
        ("plain", "../up", ":9: .*not a ROS name"),
        ("deadline: 2", "deadline: -2", ":11: fusion.deadline"),
        ("[0, 2, 0]", "[2, 0, 0]", ":6: views.mast: homography=.* is singular"),
        (
            "rotation: 90",
            "topic: a",
            ":5: views.east: topic=a and folder=.* are mutually exclusive",
        ),
        ("weight: 2", "host: 10.0.0.2", "ground_host is needed"),
        ("  plain:", "\tplain:", ":9: "),
        (FLEET_YAML, "", "views: at least one is needed"),
        (FLEET_YAML, "text", "key: value"),
    ],
)
def test_invalid_setting_is_reported_with_its_line_number(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"fleet.yaml.*{message}"):
        load_fleet_text(tmp_path, FLEET_YAML.replace(old, new))
