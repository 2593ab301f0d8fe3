import pytest

from ce_core.config.fleet import load_fleet
from ce_core.config.topology import create_pruning_specs, get_node_hosts
from ce_core.errors import InputError


@pytest.fixture
def load_node_parameters(tmp_path):
    def load_parameters(text):
        (tmp_path / "fleet.yaml").write_text(text)
        fleet = load_fleet(tmp_path / "fleet.yaml")
        return {
            spec.name: spec.parameters
            for spec in create_pruning_specs(fleet, get_node_hosts(fleet))
        }

    return load_parameters


def test_default_topology_partitions_data_over_three_edges_and_ten_uavs(
    load_node_parameters, tmp_path
):
    parameters = load_node_parameters("pruning: {data: d, skew: 0.5}")
    assert [len(parameters[edge]["uavs"]) for edge in parameters["cloud"]["edges"]] == [4, 3, 3]
    uavs = [parameters[f"uav{number}"] for number in range(1, 11)]
    assert [uav["share"] for uav in uavs] == list(range(10)) and len(parameters) == 14
    assert {(uav["data"], uav["shares"], uav["skew"]) for uav in uavs} == {
        (str(tmp_path / "d"), 10, 0.5)
    }


def test_views_act_as_uavs_when_no_data_is_set(load_node_parameters, tmp_path):
    parameters = load_node_parameters(
        "views: {a: {model: m}, b: {model: m}}\npruning: {uavs: {b: {budget: 8}}}"
    )
    assert list(parameters) == ["cloud", "edge1", "edge2", "a", "b"] and parameters["cloud"]["live"]
    assert parameters["cloud"]["model"] == str(tmp_path / "m")
    assert (parameters["b"]["patch_dir"], parameters["b"]["budget"]) == (
        str(tmp_path / "out/patches/b"),
        8,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pruning: {data: d, uavs: {a: {edge: hill}}}", "edge=hill is not in pruning.edges"),
        ("pruning: {uavs: {a: {data: d}, b: {}}}", "uavs.b: has no data"),
        ("pruning: {data: d, uavs: {a: {budjet: 4}}}", "the nearest is budget"),
        ("pruning: {data: d, uavs: many}", "expected a number"),
        ("pruning: {data: d, uavs: {cloud: {}}}", "would be named cloud"),
        (
            "pruning: {data: d, ratio: 0.5, macs: 0.5}",
            "ratio=0.5 and macs=0.5 are mutually exclusive",
        ),
        ("views: {a: {model: m}, b: {}}", "different models"),
    ],
)
def test_invalid_topology_is_reported(load_node_parameters, text, cause):
    with pytest.raises(InputError, match=cause):
        load_node_parameters(text)
