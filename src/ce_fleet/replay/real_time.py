"""Real-time replay: publishes a bag's topics and /clock to the fleet's node processes."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from rclpy.node import Node
from rosgraph_msgs.msg import Clock

from ce_core.config.deployment import create_node_specs
from ce_fleet.replay.plan import ReplayPlan
from ce_fleet.replay.recorder import BagRecorder, get_output_topics
from ce_fleet.supervisor.node_states import get_frame_count
from ce_fleet.supervisor.running_fleet import RunningFleet, run_fleet
from ce_ros.isolation import isolate_domain
from ce_ros.messages import make_header, to_nanoseconds

type FleetMonitor = Callable[[RunningFleet, list[str], Callable[[], bool]], None]
"""Takes the fleet, its view names and a stop condition, and spins until the condition is true."""

_TIMER_PERIOD_SECONDS = 0.01
_DISCOVERY_WAIT_SECONDS = 1.0
_DRAIN_WAIT_SECONDS = 3.0
_QUEUE_DEPTH = 50
# In a converted bag, the header stamps can differ from the recording times by years.
_MAX_CLOCK_SKEW_NS = 5e9


class _BagPlayer:
    def __init__(
        self, node: Node, plan: ReplayPlan, playback_rate: float, is_looping: bool
    ) -> None:
        self._node = node
        self._bag = plan.bag
        self._playback_rate = playback_rate
        self._is_looping = is_looping
        self._publishers = {
            topic: node.create_publisher(message_type, topic, _QUEUE_DEPTH)
            for topic, message_type in plan.message_types.items()
        }
        self._clock_publisher = node.create_publisher(Clock, "/clock", 1)
        self._stamp_offset_ns = _estimate_stamp_offset_ns(plan)
        self._end_time_seconds: float | None = None
        self.time_ns = self._bag.start_time_ns
        """The recording time. It keeps increasing when the bag loops, to order the output."""

    def has_all_subscribers(self) -> bool:
        return all(publisher.get_subscription_count() for publisher in self._publishers.values())

    def has_finished(self, delay_seconds: float) -> bool:
        """Return whether the last message was published more than `delay_seconds` ago."""
        end_time = self._end_time_seconds
        return end_time is not None and time.monotonic() - end_time > delay_seconds

    def start_playback(self) -> None:
        self._start_time_seconds = time.monotonic()
        self._rewind_bag()
        self._timer = self._node.create_timer(_TIMER_PERIOD_SECONDS, self._publish_due_messages)

    def _rewind_bag(self) -> None:
        self._rewind_time_ns = self.time_ns
        self._messages = self._bag.read_messages(self._publishers)
        self._next_message = next(self._messages, None)

    def _publish_due_messages(self) -> None:
        elapsed_seconds = time.monotonic() - self._start_time_seconds
        self.time_ns = self._bag.start_time_ns + round(elapsed_seconds * self._playback_rate * 1e9)
        bag_time_ns = self._bag.start_time_ns + self.time_ns - self._rewind_time_ns
        clock_ns = max(bag_time_ns + self._stamp_offset_ns, 0)
        self._clock_publisher.publish(Clock(clock=make_header(clock_ns, "").stamp))
        while self._next_message:
            topic, time_ns, data = self._next_message
            if time_ns > bag_time_ns:
                return
            self._publishers[topic].publish(data)
            self._next_message = next(self._messages, None)
        if self._is_looping:
            self._rewind_bag()
        elif self._end_time_seconds is None:
            self._end_time_seconds = time.monotonic()


def _estimate_stamp_offset_ns(plan: ReplayPlan) -> int:
    """Return the first frame's stamp minus its recording time; 0 if that is small or unstamped."""
    topic = next(iter(plan.camera_topics.values()))
    recording_time_ns, frame = plan.bag.read_first_message(topic, plan.message_types[topic])
    stamp_ns = to_nanoseconds(frame.header.stamp)
    offset_ns = stamp_ns - recording_time_ns
    return offset_ns if stamp_ns and abs(offset_ns) > _MAX_CLOCK_SKEW_NS else 0


def replay_in_real_time(
    plan: ReplayPlan,
    recorder: BagRecorder,
    *,
    playback_rate: float,
    is_looping: bool,
    domain_id: int | None,
    status_callback: Callable[[str], None],
    monitor_fleet: FleetMonitor,
) -> Counter[str]:
    """Return the processed frame count by view."""
    fleet, views = plan.fleet, list(plan.fleet.views)
    node_specs = create_node_specs(fleet, views, include_ground=False, use_sim_time=True)
    if plan.fused_views:
        fused_views = {view: fleet.views[view] for view in plan.fused_views}
        fused_fleet = fleet.model_copy(update={"views": fused_views})
        node_specs += create_node_specs(fused_fleet, [], include_ground=True, use_sim_time=True)
    with isolate_domain(domain_id, status_callback), run_fleet(fleet, node_specs) as running_fleet:
        player = _BagPlayer(running_fleet.node, plan, playback_rate, is_looping)
        output_topics = get_output_topics(fleet)
        for view in fleet.views.keys() - plan.fused_views:
            del output_topics[f"/{view}/observation"]
        recorder.record_topics(running_fleet.node, output_topics, lambda: player.time_ns)
        with suppress(KeyboardInterrupt):
            running_fleet.spin_until(
                lambda: running_fleet.is_ready() and player.has_all_subscribers()
            )
            running_fleet.spin_until(lambda: False, _DISCOVERY_WAIT_SECONDS)
            player.start_playback()
            drain_seconds = _DRAIN_WAIT_SECONDS + fleet.fusion.deadline
            monitor_fleet(running_fleet, views, lambda: player.has_finished(drain_seconds))
        return Counter({view: get_frame_count(running_fleet, view) or 0 for view in views})
