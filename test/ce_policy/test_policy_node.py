from pathlib import Path

import pytest
from cloud_edge import msg

from builders import make_agreement_counts
from ce_core.config.fleet import Fleet
from ce_core.protocols import PatchReport
from ce_experiments.benchmark.runner import read_peak_megabytes
from ce_policy.action_space import BUNDLED_POLICY, load_dqn
from ce_policy.policy import MIN_DECISION_SCENES
from ce_ros import messages
from ce_ros.transport import prepare_transport_environment


@pytest.mark.nodes
def test_node_learns_and_saves_in_under_150_megabytes(probe, tmp_path):
    fleet = Fleet.model_validate(
        {"views": {view: {} for view in "abc"}, "output": tmp_path / "out"}
    )
    # Use the DDS profile of `ce up`. The tests' own profile adds a resident 64 MB image segment.
    environment = prepare_transport_environment(fleet, "policy")
    parameters = {"views": list(fleet.views), "output": str(fleet.output)}
    node = probe.start_node("policy", parameters, environment=environment)
    requests = []
    probe.post.create_subscription(msg.Transfer, "c/transfer", requests.append)
    agreement_publisher = probe.create_publisher(msg.Agreement, "agreement")
    report_publisher = probe.create_publisher(msg.PatchReport, "c/patch_report")

    def publish_scenes():
        counts = make_agreement_counts(6, drift=-1.5)
        message = messages.pack_agreement_counts(counts, counts.reliability, probe.create_header())
        for _ in range(MIN_DECISION_SCENES):
            agreement_publisher.publish(message)
            probe.spin_for(0.01)

    publish_scenes()
    probe.wait_until(lambda: requests)
    report = PatchReport("c", requests[0].action, requests[0].remedy, "", False, "refused")
    report_publisher.publish(messages.pack_report(report))
    probe.spin_for(0.3)
    publish_scenes()
    probe.wait_until((checkpoint_path := tmp_path / "out" / "dqn.safetensors").exists)

    assert load_dqn(checkpoint_path, 0).update_count > load_dqn(BUNDLED_POLICY, 0).update_count
    assert "libtorch" not in Path(f"/proc/{node.popen.pid}/maps").read_text()
    assert read_peak_megabytes(node.popen.pid) < 150
