import re

import pytest
from cloud_edge import msg
from vision_msgs.msg import Detection2DArray

from builders import CLASSES, make_observation
from ce_core.detections import CLASS_SHARE_EXPONENT
from ce_ros import messages
from ros_harness import DEFAULT_PREFIX, JAZZY_PREFIX, unpack_detections

pytestmark = pytest.mark.nodes

BOX = [100, 100, 160, 160]


class FusionHarness:
    """A fusion node for the views a, b and c, with publishers and received messages."""

    def __init__(self, probe, prefix=DEFAULT_PREFIX):
        parameters = {"views": ["a", "b", "c"], "deadline": 0.5, "view.c.rotation": 180}
        self.process = probe.start_node("fusion", parameters, prefix=prefix)
        self.fused = probe.collect_messages(Detection2DArray, "fused")
        self.agreement = probe.collect_messages(msg.Agreement, "agreement")
        self.labels = probe.collect_messages(msg.Labels, "c/labels")
        self.publishers = {
            view: probe.create_publisher(msg.Observation, f"{view}/observation") for view in "abc"
        }

    def publish_observation(self, view, seconds, *objects):
        observation = make_observation(view, *objects, frame_number=seconds)
        header = messages.make_header(seconds * 10**9, view)
        self.publishers[view].publish(messages.pack_observation(observation, header))

    def publish_scene(self, seconds):
        self.publish_observation("a", seconds, (BOX, "jet", 0.9))
        self.publish_observation("b", seconds, (BOX, "jet", 0.9))
        self.publish_observation("c", seconds, ([240, 240, 300, 300], "prop", 0.6))


@pytest.mark.parametrize("prefix", [DEFAULT_PREFIX, JAZZY_PREFIX], ids=["latest", "jazzy"])
def test_node_publishes_fused_objects_labels_and_agreement(probe, prefix):
    harness = FusionHarness(probe, prefix)
    harness.publish_scene(5)
    probe.wait_until(lambda: harness.fused and harness.agreement and harness.labels)
    fused = unpack_detections(harness.fused[0], CLASSES)
    assert (fused.names, harness.fused[0].header.stamp.sec) == (["jet"], 5)
    assert fused.boxes[0] == pytest.approx(BOX)
    assert fused.scores[0] == pytest.approx(0.8 * 0.75**CLASS_SHARE_EXPONENT, abs=1e-4)
    labels = messages.unpack_labels(harness.labels[0])
    assert (labels.frame_number, labels.objects.names) == (5, ["jet"])
    assert labels.objects.boxes[0] == pytest.approx([240, 240, 300, 300])
    assert messages.unpack_agreement_counts(harness.agreement[0]).counts[2, 0].tolist() == [0, 1, 0]


def test_inactive_view_is_reported_and_does_not_block_fusion(probe):
    harness = FusionHarness(probe)
    for second in range(1, 5):
        harness.publish_observation("a", second, (BOX, "jet", 0.9))
        harness.publish_observation("b", second, (BOX, "jet", 0.9))
    probe.wait_until(lambda: len(harness.fused) == 4)
    probe.wait_until(lambda: "view c: no observations received" in harness.process.log_text)
    assert harness.fused[0].detections[0].results[0].hypothesis.score == pytest.approx(
        0.9, abs=1e-4
    )


def test_output_repeats_after_time_jumps_backwards(probe):
    harness = FusionHarness(probe)
    for second in (1, 2, 3, 1, 2, 3):
        harness.publish_scene(second)
    probe.wait_until(lambda: len(harness.fused) == 6)
    assert [message.header.stamp.sec for message in harness.fused[:3]] == [1, 2, 3]
    assert harness.fused[3:] == harness.fused[:3]


def test_skewed_and_malformed_views_are_reported_and_fusion_continues(probe):
    harness = FusionHarness(probe)
    malformed = msg.Observation(view="b", width=9, height=9, objects=msg.Objects(boxes=[1.0]))
    harness.publishers["b"].publish(malformed)
    for view, second in (("a", 1), ("b", 1), ("c", 500)):
        harness.publish_observation(view, second)
    skew_warning = re.compile(r"view c: stamps are skewed by \+(499|498\.9)")
    probe.wait_until(lambda: skew_warning.search(harness.process.log_text))
    assert "/b/observation refused: boxes, classes and class_scores" in harness.process.log_text
    assert len(harness.fused) == 2


def test_node_exits_without_views_parameter(probe):
    process = probe.start_node("fusion")
    assert process.popen.wait(60) == 1
    assert process.log_text.startswith("error: parameter views")
    assert process.log_text.count("\n") == 1
