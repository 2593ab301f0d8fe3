"""The configuration of a replay: a fleet, and the bag topics that feed each of its views."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ce_core.config.fleet import Fleet, PruningConfig, format_validation_error, load_fleet
from ce_core.errors import InputError
from ce_ros.navigation import get_navigation_topics
from ce_sources.bags.discovery import discover_views, get_message_type
from ce_sources.bags.reader import Bag


@dataclass(frozen=True)
class ReplayPlan:
    bag: Bag
    fleet: Fleet
    input_topics: dict[str, dict[str, str]]
    """Bag topics by view and role. A role is a fleet file key: `topic` (the camera), `pose`..."""
    message_types: dict[str, type]
    """By input topic."""
    fused_views: list[str]
    """The views that take part in fusion. Static cameras do so only if a fleet file lists them,
    because a bag does not record whether their fields of view overlap."""

    @property
    def camera_topics(self) -> dict[str, str]:
        return {view: topics["topic"] for view, topics in self.input_topics.items()}

    def format_fleet_file(self) -> str:
        """Return the fleet as YAML, which the user can edit and pass to `--fleet`."""
        settings = self.fleet.model_dump(mode="json", exclude_defaults=True, exclude={"output"})
        return yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=60)


def plan_replay(
    bag: Bag,
    fleet_path: Path | None,
    model_path: Path | None,
    output_directory: Path,
    status_callback: Callable[[str], None],
) -> ReplayPlan:
    """Without `fleet_path`, the views are discovered from the bag's topics.

    The fleet file's hosts, transport, domain and output directory are overridden, because a
    replay must neither communicate with the real drones nor modify their patches.
    """
    fleet = load_fleet(fleet_path) if fleet_path else _discover_fleet(bag, status_callback)
    fleet.check_views([])
    input_topics, views = {}, {}
    for name, view in fleet.views.items():
        if view.folder:
            raise InputError(
                f"{fleet_path}: view {name} has folder={view.folder}, but a replay needs a topic"
            )
        camera_topic = _resolve_topic(view.topic or "image", name)
        if camera_topic not in bag.topics and f"{camera_topic}/compressed" in bag.topics:
            camera_topic += "/compressed"
        navigation_topics = get_navigation_topics(view, camera_topic) if view.pose else {}
        input_topics[name] = {"topic": camera_topic} | {
            role: _resolve_topic(topic, name) for role, topic in navigation_topics.items()
        }
        views[name] = view.model_copy(update={"host": None, **input_topics[name]})
    overrides: dict[str, Any] = {
        "ground_host": None,
        "transport": "fleet",
        "pruning": PruningConfig(),
        "views": views,
        "output": output_directory.absolute(),
        "domain": None,
    }
    if model_path:
        overrides["model"] = model_path.absolute()
    message_types = {
        topic: get_message_type(bag, topic, role)
        for topics_by_role in input_topics.values()
        for role, topic in topics_by_role.items()
    }
    fused_views = [name for name, view in views.items() if view.pose or fleet_path]
    local_fleet = fleet.model_copy(update=overrides)
    return ReplayPlan(bag, local_fleet, input_topics, message_types, fused_views)


def _discover_fleet(bag: Bag, status_callback: Callable[[str], None]) -> Fleet:
    views, notes = discover_views(bag)
    for note in notes:
        status_callback(f"note: {note}")
    if not views:
        raise InputError(f"{bag.path}: contains no usable Image or CompressedImage topic")
    try:
        return Fleet.model_validate({"views": views})
    except ValidationError as error:
        raise InputError(f"{bag.path}: {format_validation_error(error)}") from error


def _resolve_topic(topic: str, view: str) -> str:
    return topic if topic.startswith("/") else f"/{view}/{topic}"
