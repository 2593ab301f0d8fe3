"""Converts a fleet to node specifications, which `ros2 launch` and `ce up` both start."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ce_core.config.fleet import Fleet
from ce_core.config.settings import FusionSettings, NavigationSettings, Settings, ViewFusionSettings
from ce_core.devices import has_cuda_driver
from ce_core.files import PATCH_DIRECTORY_NAME, write_atomically
from ce_core.keys import get_key_path
from ce_core.output_kinds import NODE_PARAMETERS
from ce_core.outputs import check_output_files


@dataclass(frozen=True)
class NodeSpec:
    executable: str
    name: str
    namespace: str
    """Relative to the fleet's namespace."""
    parameters: dict[str, Any]
    remappings: dict[str, str] = field(default_factory=dict)
    composed_nodes: tuple["NodeSpec", ...] = ()
    """The nodes that run inside this node's process."""

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.name}".lstrip("/")

    def write_parameters(self, output_directory: Path) -> Path:
        """Write a ROS parameter file. Strings are quoted, so numeric-looking ones stay strings."""

        class Dumper(yaml.SafeDumper):
            def represent_str(self, data: str) -> yaml.ScalarNode:
                return self.represent_scalar("tag:yaml.org,2002:str", data, style="'")

            def ignore_aliases(self, data: Any) -> bool:
                return True

        Dumper.add_representer(str, Dumper.represent_str)
        # With composed nodes, avoid a `/**` section: it would merge with that of a later parameter
        # file, whose values would then lose to the node-specific sections.
        sections = {f"/**/{spec.path}": spec for spec in (self, *self.composed_nodes)}
        sections = sections if self.composed_nodes else {"/**": self}
        document = {
            node_pattern: {"ros__parameters": spec.parameters}
            for node_pattern, spec in sections.items()
        }
        path = output_directory / f"{self.path.replace('/', '.')}.yaml"
        check_output_files([path], NODE_PARAMETERS)
        write_atomically(path, yaml.dump(document, None, Dumper, allow_unicode=True).encode())
        return path


def create_node_specs(
    fleet: Fleet, views: Sequence[str], *, include_ground: bool, use_sim_time: bool = False
) -> list[NodeSpec]:
    """Return one host's nodes: those of `views`, plus fusion and policy if `include_ground`.

    With `use_sim_time`, the nodes take their time from /clock.
    """
    fleet.check_views(views)
    specs = [_create_detector_spec(fleet, name, detector_count=len(views)) for name in views]
    image_directories = {
        name: directory for name in views if (directory := fleet.views[name].folder)
    }
    if image_directories:
        parameters = {"views": list(image_directories), **fleet.source.model_dump()}
        parameters |= {
            f"view.{name}.folder": str(directory) for name, directory in image_directories.items()
        }
        specs.append(NodeSpec("source", f"source_{next(iter(image_directories))}", "", parameters))
    if include_ground:
        parameters = {
            "views": list(fleet.views),
            "preset": fleet.preset,
            "output": str(fleet.output),
            **_dump_non_defaults(fleet.fusion, FusionSettings),
        }
        for name, view in fleet.views.items():
            parameters |= {
                f"view.{name}.{key}": value
                for key, value in _dump_non_defaults(view, ViewFusionSettings).items()
            }
        specs.append(NodeSpec("fusion", "fusion", "", parameters))
    if include_ground and fleet.policy.enabled:
        parameters = {"views": list(fleet.views), "preset": fleet.preset, "seed": fleet.policy.seed}
        specs.append(NodeSpec("policy", "policy", "", parameters | {"output": str(fleet.output)}))
    for spec in specs:
        spec.parameters.update({"use_sim_time": True} if use_sim_time else {})
        spec.parameters.update({} if spec.executable == "source" else get_key_parameter(fleet))
    return specs


def compose_detectors(specs: Sequence[NodeSpec]) -> list[NodeSpec]:
    """Move one host's detectors into a single process if they run on torch.

    They then share one copy of the network and one CUDA context, and their frames are batched.
    """
    detectors = [spec for spec in specs if spec.executable == "detector"]
    device = detectors[0].parameters["device"] if len(detectors) > 1 else "cpu"
    if device == "cpu" or (device == "auto" and not has_cuda_driver()):
        return list(specs)
    parameters: dict[str, Any] = {"views": [spec.namespace for spec in detectors]}
    for spec in detectors:
        parameters |= {f"view.{spec.namespace}.topic": topic for topic in spec.remappings.values()}
    container = NodeSpec(
        "detectors", f"detectors_{detectors[0].namespace}", "", parameters, {}, (*detectors,)
    )
    return [container, *(spec for spec in specs if spec not in detectors)]


def get_key_parameter(fleet: Fleet) -> dict[str, str]:
    """Always set the path, even the default, so that a detector never starts without a key."""
    return {"key": str(get_key_path(fleet.key))}


def get_patch_directory(fleet: Fleet, view: str) -> Path:
    return fleet.output / PATCH_DIRECTORY_NAME / view


def _dump_non_defaults(settings: Settings, settings_type: type[Settings]) -> dict[str, Any]:
    """Omit default values, since a ROS parameter cannot be None or an empty list."""
    return settings.model_dump(
        mode="json", include=set(settings_type.model_fields), exclude_defaults=True
    )


def _create_detector_spec(fleet: Fleet, view_name: str, detector_count: int) -> NodeSpec:
    view = fleet.views[view_name]
    parameters = fleet.detector.model_dump() | {
        "view": view_name,
        "model": str(view.model or fleet.model or ""),
        "preset": fleet.preset,
        "guard": str(view.guard or ""),
        "patch_dir": str(get_patch_directory(fleet, view_name)),
        "threads": fleet.detector.threads or max(len(os.sched_getaffinity(0)) // detector_count, 1),
    }
    if view.pose:
        parameters |= _dump_non_defaults(
            fleet.get_navigation_settings(view_name), NavigationSettings
        )
    remappings = {"image": view.topic} if view.topic else {}
    return NodeSpec("detector", "detector", view_name, parameters, remappings)
