"""The `source` node: publishes image directories as synchronised cameras."""

from pathlib import Path

from pydantic import Field
from rclpy.node import Node
from sensor_msgs.msg import Image

from ce_core.config.settings import Settings, SourceSettings
from ce_core.errors import InputError
from ce_core.images import read_image
from ce_ros.diagnostics import Diagnostics
from ce_ros.images import to_image_message
from ce_ros.messages import make_header
from ce_ros.node_process import run_node
from ce_ros.parameters import ViewListSettings, declare_settings
from ce_sources.image_directories import list_scenes

_DISCOVERY_DELAY_SECONDS = 1.0  # for DDS discovery between the detectors and downstream nodes


class _ViewDirectorySettings(Settings):
    folder: str = Field(default="", min_length=1, description="The view's image directory.")


class SourceNode(Node):
    """When looping, the clock selects the scene, which synchronises sources on several hosts."""

    def __init__(self) -> None:
        super().__init__("source")
        views = declare_settings(self, ViewListSettings).views
        self._settings = declare_settings(self, SourceSettings)
        image_directories = {
            view: Path(declare_settings(self, _ViewDirectorySettings, f"view.{view}.").folder)
            for view in views
        }
        self._scenes = list(list_scenes(image_directories).values())
        self._image_publishers = {
            view: self.create_publisher(Image, f"{view}/image", 5) for view in views
        }
        self._period_ns = round(1e9 / self._settings.rate)
        self._last_tick = self._played_scene_count = self._subscribed_tick_count = 0
        self._diagnostics = Diagnostics(self, self._get_status)
        self.create_timer(min(0.25 / self._settings.rate, 0.1), self._publish_scene)

    def _get_status(self) -> dict[str, object]:
        return {"played": self._played_scene_count, "finished": self._is_finished()}

    def _is_finished(self) -> bool:
        return not self._settings.loop and self._played_scene_count == len(self._scenes)

    def _publish_scene(self) -> None:
        tick = self.get_clock().now().nanoseconds // self._period_ns
        if tick == self._last_tick or self._is_finished():
            return
        self._last_tick = tick
        if not self._settings.loop and not self._played_scene_count:
            has_subscribers = all(
                publisher.get_subscription_count() for publisher in self._image_publishers.values()
            )
            self._subscribed_tick_count += has_subscribers
            if self._subscribed_tick_count <= _DISCOVERY_DELAY_SECONDS * self._settings.rate:
                return
        scene = self._scenes[
            tick % len(self._scenes) if self._settings.loop else self._played_scene_count
        ]
        for view, path in scene.items():
            if self._image_publishers[view].get_subscription_count():
                try:
                    image = to_image_message(
                        read_image(path), make_header(tick * self._period_ns, view)
                    )
                except InputError as error:
                    self._diagnostics.report_warning(str(path), f"skipped {error}")
                else:
                    self._image_publishers[view].publish(image)
        self._played_scene_count += 1


def main() -> None:
    run_node(SourceNode)


if __name__ == "__main__":
    main()
