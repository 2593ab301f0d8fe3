"""Real nodes reject messages that lack the fleet's signature, and replayed messages."""

import copy
import json

import numpy as np
import pytest
from cloud_edge import msg, srv
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.srv import GetParameters, SetParameters, SetParametersAtomically
from rclpy.parameter import Parameter, parameter_value_to_python
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from builders import make_agreement_counts, make_observation, run_ce
from ce_core.errors import InputError
from ce_core.formats.patch_file import COLOUR_MATRIX_KEY, STATISTICS_PATCH_TYPE, Patch
from ce_core.keys import load_key
from ce_core.protocols import Labels, PatchReport, Transfer
from ce_ros import messages
from ce_ros.calls import Caller
from ce_ros.images import to_image_message
from ce_ros.post import GREETING_TOPIC, Post

pytestmark = pytest.mark.nodes

BOX = ([100, 100, 160, 160], "jet", 0.9)
SIGNATURE_ERROR = "not signed with this fleet's key"


def create_observation_message(second):
    return messages.pack_observation(
        make_observation("a", BOX), messages.make_header(second * 10**9, "")
    )


def wait_for_rejections(probe, node, count):
    probe.wait_until(lambda: probe.get_status(node).get("refused_messages") == str(count))


def publish_unauthorised(probe, tmp_path, topic, message):
    """Publish `message` three times: unsigned, signed with another key, and without its MAC."""
    unsigned_publisher = probe.create_publisher(type(message), topic, signed=False)
    unsigned_publisher.publish(message)
    other_post = Post(probe.node, load_key(tmp_path / "other.key"))
    probe.wait_until(lambda: probe.node.resolve_topic_name(topic) in probe.post.challenges_by_topic)
    other_publisher = other_post.publisher(type(message), topic)
    other_post.challenges_by_topic = probe.post.challenges_by_topic
    probe.wait_until(lambda: other_publisher.ready)
    probe.spin_for(0.5)
    other_publisher.publish(message)
    message.envelope.mac = []
    unsigned_publisher.publish(message)


def test_fusion_accepts_a_signed_observation_once_even_across_a_restart(probe, tmp_path):
    parameters = {"views": ["a"], "output": str(tmp_path)}
    fusion = probe.start_node("fusion", parameters)
    fused = probe.collect_messages(Detection2DArray, "fused")
    greetings, latched = [], QoSProfile(depth=9, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    probe.node.create_subscription(msg.Greeting, GREETING_TOPIC, greetings.append, latched)
    signed_sender = probe.create_publisher(msg.Observation, "a/observation")
    unsigned_publisher = probe.create_publisher(msg.Observation, "a/observation", signed=False)
    greeting_publisher = probe.node.create_publisher(msg.Greeting, GREETING_TOPIC, latched)

    signed_sender.publish(recorded := create_observation_message(1))
    probe.wait_until(lambda: fused)
    unsigned_publisher.publish(recorded)
    altered = copy.deepcopy(recorded)
    altered.envelope.sequence += 1000
    unsigned_publisher.publish(altered)
    publish_unauthorised(probe, tmp_path, "a/observation", create_observation_message(2))
    wait_for_rejections(probe, "fusion", 5)
    assert "a/observation refused: duplicate message" in fusion.log_text

    assert fusion.stop() == 0
    old_greetings = [
        message for message in greetings if f"{probe.namespace}/a/observation" in message.topics
    ]
    probe.wait_until(lambda: not unsigned_publisher.get_subscription_count())
    restarted_fusion = probe.start_node("fusion", parameters)
    probe.wait_until(lambda: len(probe.post.challenges_by_topic[old_greetings[0].topics[0]]) == 2)
    probe.wait_until(unsigned_publisher.get_subscription_count)
    probe.spin_for(0.5)
    greeting_publisher.publish(old_greetings[0])
    unsigned_publisher.publish(recorded)
    probe.spin_for(0.5)
    signed_sender.publish(create_observation_message(3))
    probe.wait_until(lambda: len(fused) > 1)
    assert [message.header.stamp.sec for message in fused] == [1, 3]
    assert probe.key.secret.hex() not in fusion.log_text + restarted_fusion.log_text


def test_policy_rejects_unsigned_messages_and_repeats_an_unanswered_request(probe, tmp_path):
    probe.start_node("policy", {"views": ["a", "b", "c"], "output": str(tmp_path)})
    requests = probe.collect_messages(msg.Transfer, "c/transfer", wait_for_publisher=True)
    low_agreement = messages.pack_agreement_counts(
        make_agreement_counts(1, drift=1), np.zeros((3, 1)), probe.create_header()
    )
    publish_unauthorised(probe, tmp_path, "agreement", low_agreement)
    report = messages.pack_report(PatchReport("c", 0, "class", "", False, "unauthorised"))
    publish_unauthorised(probe, tmp_path, "c/patch_report", report)
    wait_for_rejections(probe, "policy", 6)

    fusion = probe.create_publisher(msg.Agreement, "agreement")
    for _ in range(40):
        fusion.publish(low_agreement)
    probe.wait_until(lambda: len(requests) == 2)
    assert messages.unpack_transfer(requests[0]) == messages.unpack_transfer(requests[1])


def test_only_signed_requests_change_a_detector(probe, detector, airport, tmp_path):
    probe.start_node("detector", namespace="v")
    reports = probe.collect_messages(msg.PatchReport, "v/patch_report", wait_for_publisher=True)
    labels = messages.pack_labels(
        Labels("v", 1, make_observation("v", BOX).detections, np.zeros((0, 3, 3)))
    )
    publish_unauthorised(probe, tmp_path, "v/labels", labels)
    publish_unauthorised(
        probe, tmp_path, "v/transfer", messages.pack_transfer(Transfer("v", 1, "class"))
    )
    wait_for_rejections(probe, "v/detector", 6)
    requests = probe.create_publisher(msg.Transfer, "v/transfer")
    for count in (1, 2):  # A repeated request gets the same report again.
        requests.publish(messages.pack_transfer(Transfer("v", 2, "class")))
        probe.wait_until(lambda: len(reports) == count)  # noqa: B023
    assert messages.unpack_report(reports[0]) == messages.unpack_report(reports[1])
    assert reports[0].action == 2

    model, prefix = detector.model, "v/detector/"
    patch = Patch(
        STATISTICS_PATCH_TYPE, model.base_id, model.backbone_id, {COLOUR_MATRIX_KEY: np.eye(3, 4)}
    )
    for service_type, name, fields in (
        (srv.ApplyPatch, "apply_patch", {"data": patch.encode()}),
        (srv.RevertPatch, "revert_patch", {}),
        (srv.LendFrames, "lend_frames", {}),
        (srv.SwapModel, "swap_model", {}),
    ):
        response = probe.call_service(service_type, prefix + name, signed=False, **fields)
        assert not response.started and SIGNATURE_ERROR in response.message
    for name in ("model", "patch_dir", "guard", "preset", "view", "key"):
        change = Parameter(name, value="paper").to_parameter_msg()
        result = probe.call_service(
            SetParameters, prefix + "set_parameters", parameters=[change]
        ).results[0]
        assert not result.successful and "read-only" in result.reason

    def get_patch_ids():
        description = probe.call_service(srv.DescribeModel, prefix + "describe_model", signed=False)
        return None if description.changing else description.patches

    assert get_patch_ids() == []
    signed_sender = Caller(probe.node, probe.key, srv.ApplyPatch, prefix + "apply_patch")
    probe.wait_until(signed_sender.client.service_is_ready)
    signed_sender.call(recorded := srv.ApplyPatch.Request(data=patch.encode()))
    probe.wait_until(lambda: get_patch_ids() == [patch.id])
    download = probe.call_service(srv.GetPatch, prefix + "get_patch", signed=False, id=patch.id)
    assert not download.data and SIGNATURE_ERROR in download.message
    assert (
        probe.call_service(srv.GetPatch, prefix + "get_patch", id=patch.id).data.tobytes()
        == patch.encode()
    )
    assert probe.call_service(srv.RevertPatch, prefix + "revert_patch").started
    probe.wait_until(lambda: get_patch_ids() == [])
    fields = {"envelope": recorded.envelope, "data": recorded.data}
    response = probe.call_service(srv.ApplyPatch, prefix + "apply_patch", signed=False, **fields)
    assert (
        response.message == "refused: duplicate request (replayed sequence number)"
        and get_patch_ids() == []
    )

    (fleet := tmp_path / "fleet.yaml").write_text("key: other.key\nviews: {v: {}}")
    patch.save(tmp_path / "patch")
    command = "patch", "apply", fleet, tmp_path / "patch", "--namespace", probe.namespace
    assert SIGNATURE_ERROR in run_ce(*command, expected_status=1).stderr and get_patch_ids() == []


def get_parameters(probe, node, *names):
    values = probe.call_service(GetParameters, f"{node}/get_parameters", names=names).values
    return [parameter_value_to_python(value) for value in values]


def test_unsigned_parameter_changes_are_rejected(probe, detector, tmp_path):
    probe.start_node("detector", {"pose": "pose", "fov": 60})
    probe.start_node("fusion", {"views": ["a"], "output": str(tmp_path)})
    changes = {"scale": 2.0, "mount": [0.0, 45.0, 0.0], "pose": "other", "threads": 1}
    original_values = get_parameters(probe, "detector", *changes)
    parameters = [
        Parameter(name, value=value).to_parameter_msg() for name, value in changes.items()
    ]
    results = probe.call_service(
        SetParameters, "detector/set_parameters", parameters=parameters
    ).results
    assert ["needs the fleet's key" in result.reason for result in results] == [True] * 4

    mixed = [Parameter("min_score", value=0.5).to_parameter_msg(), parameters[0]]
    service = "detector/set_parameters_atomically"
    assert not probe.call_service(
        SetParametersAtomically, service, parameters=mixed
    ).result.successful
    request = {"parameters": json.dumps(changes), "signed": False}
    response = probe.call_service(srv.ChangeParameters, "detector/change_parameters", **request)
    assert not response.successful and SIGNATURE_ERROR in response.message
    assert get_parameters(probe, "detector", *changes) == original_values

    sim_time = [Parameter("use_sim_time", value=True).to_parameter_msg()]
    for node in ("detector", "fusion"):
        (result,) = probe.call_service(
            SetParameters, f"{node}/set_parameters", parameters=sim_time
        ).results
        assert not result.successful and "read-only" in result.reason


def test_signed_request_changes_parameters_atomically(probe, detector, airport, tmp_path):
    probe.start_node("detector", namespace="v")
    (fleet := tmp_path / "fleet.yaml").write_text("views: {v: {}}")
    command = "set", fleet, "--namespace", probe.namespace
    run_ce(*command, "pose=pose", "mount=[0, 80.5, 0]")
    assert get_parameters(probe, "v/detector", "pose", "mount") == ["pose", [0, 80.5, 0]]
    for assignment in ("scale", "mount=[0"):
        assert assignment in run_ce(*command, assignment, expected_status=1).stderr
    for text, cause in (
        ('{"scale": 2, "mount": [1]}', "mount: expected three numbers"),
        ('{"scale": 2, "model": "other"}', "model: is unknown or read-only"),
        ("[]", "expected a JSON object"),
        ("scale=2", "invalid JSON"),
    ):
        response = probe.call_service(
            srv.ChangeParameters, "v/detector/change_parameters", parameters=text
        )
        assert not response.successful and cause in response.message
    assert get_parameters(probe, "v/detector", "scale") == [0]

    run_ce(*command, "pose=", "mount=[]", "scale=0.1")
    for name in ("DEACTIVATE", "CLEANUP", "CONFIGURE", "ACTIVATE"):
        transition = Transition(id=getattr(Transition, f"TRANSITION_{name}"))
        assert probe.call_service(
            ChangeState, "v/detector/change_state", transition=transition
        ).success
    results = probe.collect_messages(Detection2DArray, "v/detections", wait_for_publisher=True)
    probe.create_publisher(Image, "v/image").publish(
        to_image_message(airport.image, probe.create_header())
    )
    probe.wait_until(lambda: results)
    assert len(results[0].detections) < len(detector(airport.image, 0.25))  # too small at scale=0.1


def test_edge_rejects_unsigned_rounds_replies_and_downloads(probe, tmp_path):
    probe.start_node(
        "edge", {"uavs": ["a"], "folder": str(tmp_path / "edge")}, remap=["__node:=edge"]
    )
    for service_type, name, sender in (
        (srv.StartRound, "start_round", "cloud"),
        (srv.FinishRound, "finish_round", "a"),
        (srv.GetChunk, "get_chunk", "a"),
    ):
        round_message = msg.Round(sender=sender, run="r", number=1)
        assert (
            SIGNATURE_ERROR
            in probe.call_service(
                service_type, f"edge/{name}", signed=False, round=round_message
            ).message
        )
    probe.wait_until(lambda: probe.get_status("edge").get("round") == "0")


def test_unsigned_service_response_is_rejected(probe):
    probe.node.create_service(srv.GetPatch, "get_patch", lambda _, response: response)
    with pytest.raises(InputError, match=SIGNATURE_ERROR):
        probe.call_service(srv.GetPatch, "get_patch")


def test_standalone_detector_needs_no_key(probe, detector, airport, tmp_path):
    (tmp_path / "file").touch()
    probe.start_node(
        "detector", environment={"ROS_HOME": str(tmp_path / "file"), "ROS_LOG_DIR": str(tmp_path)}
    )
    results = probe.collect_messages(Detection2DArray, "detections")
    probe.create_publisher(Image, "image").publish(
        to_image_message(airport.image, probe.create_header())
    )
    probe.wait_until(lambda: results)
    assert results[0].detections
