"""The fleet file: one YAML file that describes a deployment."""

import difflib
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from ce_core.config.settings import (
    TOPIC_PATTERN,
    DetectorSettings,
    FusionSettings,
    NavigationSettings,
    PolicySettings,
    PresetSettings,
    PruningSettings,
    Settings,
    SourceSettings,
    ViewFusionSettings,
    create_pattern_validator,
)
from ce_core.errors import InputError
from ce_core.formats.yaml_file import TextLoader, create_yaml_error, read_yaml

MAX_NODES = 256
CLOUD_NODE_NAME = "cloud"
_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_NAME_PATTERN = r"[A-Za-z](_?[A-Za-z0-9])*"


def _resolve_fleet_path(path: Path, info: ValidationInfo) -> Path:
    if "\0" in str(path):
        raise ValueError("the path contains a NUL character")
    # Use os.path, because pathlib raises on an unknown ~user and on a name that is too long.
    expanded = os.path.expanduser(path)  # noqa: PTH111
    if not info.context:
        return Path(expanded).absolute()
    base_directory: Path = info.context["base_directory"].absolute()
    exists_verbatim = os.path.exists(base_directory / expanded)  # noqa: PTH110
    return base_directory / (expanded if exists_verbatim else expanded.replace("\\", "/"))


ViewName = Annotated[
    str, create_pattern_validator(_NAME_PATTERN, "a ROS name: a letter, then letters, digits and _")
]
Topic = Annotated[str, create_pattern_validator(TOPIC_PATTERN, "a ROS topic name")]
Host = Annotated[
    str, create_pattern_validator(r"[A-Za-z0-9][A-Za-z0-9.-]*", "an IPv4 address or a host name")
]
FilePath = Annotated[Path, AfterValidator(_resolve_fleet_path)]


class ViewConfig(ViewFusionSettings, NavigationSettings):
    topic: Topic | None = None
    """The camera's topic, by default `image` in the view's namespace."""
    folder: FilePath | None = None
    """A directory of images that a source node publishes instead of a camera."""
    host: Host | None = None
    model: FilePath | None = None
    guard: FilePath | None = None
    """A labelled data set on which a patch must not reduce accuracy."""

    @model_validator(mode="after")
    def _check_camera(self) -> "ViewConfig":
        if self.topic and self.folder:
            raise ValueError(f"topic={self.topic} and folder={self.folder} are mutually exclusive")
        if self.pose and (self.folder or self.rotation or self.homography):
            raise ValueError(
                f"pose={self.pose} cannot be combined with folder, rotation or homography"
            )
        return self


class EdgeConfig(Settings):
    host: Host | None = None


class UavConfig(EdgeConfig):
    edge: ViewName | None = None
    """By default, UAVs are assigned to edges round-robin."""
    data: FilePath | None = None
    """The UAV's own data set, instead of a partition of `pruning.data`."""
    budget: int = Field(default=0, ge=0)
    """The maximum number of samples per round; 0 means no limit."""


def _create_count_validator(name_prefix: str) -> BeforeValidator:
    """Expand a count N to a mapping with the keys `name_prefix` + 1 to `name_prefix` + N."""

    def expand_count(value: object) -> object:
        if isinstance(value, str | int):
            if not re.fullmatch(r"[0-9]{1,3}", str(value)):
                raise ValueError(
                    f"expected a number up to {MAX_NODES} or a mapping of names, got {value!r:.40}"
                )
            return {f"{name_prefix}{number}": {} for number in range(1, int(value) + 1)}
        return value

    return BeforeValidator(expand_count)


class PruningConfig(PruningSettings):
    data: FilePath | None = None
    """Partitioned among the UAVs. If no data is set at all, the views act as UAVs in flight."""
    skew: float = Field(default=0.0, ge=0, le=1e6)
    val: FilePath | None = None
    out: FilePath | None = None
    edges: Annotated[dict[ViewName, EdgeConfig], _create_count_validator("edge")] = Field(
        default={f"edge{number}": EdgeConfig() for number in (1, 2, 3)},
        min_length=1,
        max_length=MAX_NODES,
    )
    uavs: Annotated[dict[ViewName, UavConfig], _create_count_validator("uav")] = Field(
        default={}, min_length=1, max_length=MAX_NODES
    )


class Fleet(PresetSettings):
    format_version: int = Field(default=1, ge=1, le=1)
    views: dict[ViewName, ViewConfig] = Field(default={}, min_length=1, max_length=MAX_NODES)
    model: FilePath | None = None
    output: FilePath = Field(default=Path("out"), validate_default=True)
    key: FilePath | None = None
    """The path of the fleet's key file; by default the per-user key."""
    elevation: float | None = None
    """The ground's altitude, for every moving view that does not set its own."""
    ground_host: Host | None = None
    domain: int | None = Field(default=None, ge=0, le=232)
    transport: Literal["fleet", "system"] = "fleet"
    """`system` leaves the middleware configuration to the environment."""
    detector: DetectorSettings = DetectorSettings()
    fusion: FusionSettings = FusionSettings()
    policy: PolicySettings = PolicySettings()
    source: SourceSettings = SourceSettings()
    pruning: PruningConfig = PruningConfig()

    @property
    def is_pruning_live(self) -> bool:
        return not self.pruning.data and not any(uav.data for uav in self.pruning.uavs.values())

    @property
    def uavs(self) -> dict[str, UavConfig]:
        if self.is_pruning_live:
            return dict.fromkeys(self.views, UavConfig()) | self.pruning.uavs
        return self.pruning.uavs or {f"uav{number}": UavConfig() for number in range(1, 11)}

    @property
    def uavs_by_edge(self) -> dict[str, list[str]]:
        """The UAV names by edge, omitting edges without UAVs."""
        members: dict[str, list[str]] = {edge: [] for edge in self.pruning.edges}
        for default_edge, (name, uav) in zip(
            itertools.cycle(members), self.uavs.items(), strict=False
        ):
            members[uav.edge or default_edge].append(name)
        return {edge: uavs for edge, uavs in members.items() if uavs}

    @property
    def hosts(self) -> list[str]:
        nodes: list[ViewConfig | EdgeConfig] = [
            *self.views.values(),
            *self.pruning.edges.values(),
            *self.uavs.values(),
        ]
        hosts = [self.ground_host, *(node.host for node in nodes)]
        return sorted({host for host in hosts if host})

    @property
    def transport_description(self) -> str:
        """A phrase for log messages that says which hosts the fleet communicates with."""
        if self.transport == "system":
            return "on the system's transport"
        return f"with {', '.join(self.hosts)}" if self.hosts else "on loopback only"

    def get_navigation_settings(self, view_name: str) -> NavigationSettings:
        view = self.views[view_name]
        inherits_elevation = view.pose and view.elevation is None
        return view.model_copy(update={"elevation": self.elevation}) if inherits_elevation else view

    def check_views(self, view_names: Iterable[str]) -> None:
        if not self.views:
            raise InputError(
                "the fleet has no views; run a pruning-only fleet with `ce prune --fleet`"
            )
        for name in view_names:
            if name not in self.views:
                raise InputError(f"the fleet has no view {name!r}, only {', '.join(self.views)}")

    @model_validator(mode="after")
    def _check_consistency(self) -> "Fleet":
        if not self.views and self.is_pruning_live:
            raise ValueError("views: at least one is needed")
        if self.hosts and not self.ground_host:
            raise ValueError(f"ground_host is needed, because nodes set host={self.hosts[0]}")
        for name, uav in self.pruning.uavs.items():
            if uav.edge and uav.edge not in self.pruning.edges:
                raise ValueError(f"pruning.uavs.{name}: edge={uav.edge} is not in pruning.edges")
            if not (name in self.views if self.is_pruning_live else uav.data or self.pruning.data):
                raise ValueError(
                    f"pruning.uavs.{name}: has no data"
                    + " and is not in views" * self.is_pruning_live
                )
        if self.preset == "paper" and any(view.pose for view in self.views.values()):
            raise ValueError("preset=paper supports only static views, but a view sets pose")
        if self.elevation is not None and any(
            len(view.origin) == 2 for view in self.views.values()
        ):
            raise ValueError(f"elevation={self.elevation:g} requires an altitude in each origin")
        has_image_directories = any(view.folder for view in self.views.values())
        if has_image_directories and self.source.rate * self.fusion.tolerance >= 1:
            raise ValueError(
                f"at source.rate={self.source.rate:g}, two scenes fall within "
                f"fusion.tolerance={self.fusion.tolerance:g}; reduce one of them"
            )
        return self


class _FleetLoader(TextLoader):
    """Rejects duplicate keys, maps null values to None, and supports `<<` merge keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        entries = super().construct_mapping(node, deep)
        visited_keys = set()
        for key, value in node.value:
            if key.value in visited_keys:
                raise create_yaml_error(f"duplicate key {key.value}", key.start_mark)
            visited_keys.add(key.value)
            if value.value in _YAML_NULLS:
                entries[key.value] = None
        merged_sections = entries.pop("<<", {})
        for section in merged_sections if isinstance(merged_sections, list) else [merged_sections]:
            if not isinstance(section, dict):
                raise create_yaml_error("<< expects an alias of a mapping", node.start_mark)
            entries = section | entries
        return entries


def load_fleet(path: Path) -> Fleet:
    """Load and validate a fleet file. Relative paths are resolved against its directory."""
    document, tree = read_yaml(path, _FleetLoader)
    try:
        return Fleet.model_validate(document, context={"base_directory": path.parent})
    except ValidationError as error:
        line_index = _find_line_number(tree, _get_first_error(error)["loc"])
        raise InputError(f"{path}:{line_index}: {format_validation_error(error)}") from error


def check_namespace(namespace: str) -> None:
    if namespace.strip("/") and not re.fullmatch(TOPIC_PATTERN, namespace.removesuffix("/")):
        raise InputError(f"{namespace!r} is not a ROS namespace")


def format_validation_error(error: ValidationError) -> str:
    """Format the first error as `dotted.key: cause`."""
    details = _get_first_error(error)
    keys = [str(key) for key in details["loc"] if key != "[key]"]
    cause = details["msg"].removeprefix("Value error, ")
    if details["type"] == "model_type":
        cause = "expected a mapping (`key: value` lines)"
    if details["type"] == "extra_forbidden":
        section: Any = Fleet
        if len(keys) > 1:
            section_types = {"views": ViewConfig, "edges": EdgeConfig, "uavs": UavConfig}
            section_type = section_types.get(keys[-3] if keys[2:] else "")
            section = section_type or Fleet.model_fields[keys[0]].annotation
        close_matches = difflib.get_close_matches(
            keys[-1].lower(), section.model_fields, 1, cutoff=0
        )
        cause = f"unknown key; the nearest is {close_matches[0]}"
    return f"{'.'.join(keys)}: {cause}" if keys else cause


def _get_first_error(error: ValidationError) -> ErrorDetails:
    """Prefer an unknown-key error, since a misspelt key also causes a missing-key error."""
    return min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")


def _find_line_number(node: yaml.Node | None, keys: tuple[str | int, ...]) -> int:
    line_index = 0
    for expected_key in keys:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.value == expected_key:
                line_index, node = key.start_mark.line, value
    return line_index + 1
