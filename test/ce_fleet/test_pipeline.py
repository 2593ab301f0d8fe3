from dataclasses import replace
from unittest.mock import Mock

import pytest

from builders import make_observation
from ce_core.config.settings import FusionSettings, ViewFusionSettings
from ce_core.protocols import Labels, PatchReport, Transfer
from ce_fleet.pipeline import Pipeline
from ce_fusion.service import AgreementUpdate, FusedScene, FusionService

JET = [100, 100, 160, 160], "jet", 0.9


@pytest.fixture
def views():
    return {view: Mock() for view in "abc"}


@pytest.fixture
def fusion_service(views, tmp_path):
    view_settings = dict.fromkeys(views, ViewFusionSettings())
    return FusionService(view_settings, FusionSettings(), "default", tmp_path)


def test_scene_leads_to_labels_a_transfer_and_a_report(views, fusion_service):
    transfer = Transfer("c", 1, "statistics")
    report = PatchReport("c", 1, "statistics", "", True, "applied", seconds=2.0)
    views["c"].run_transfer.return_value = report
    policy, report_callback, message_types = Mock(), Mock(), []
    policy.process_scene.return_value = [transfer]

    def transmit_message(message):
        message_types.append(type(message))
        return replace(message, seconds=0.0) if message is report else message

    pipeline = Pipeline(views, fusion_service, policy, transmit_message)
    for view in views:
        pipeline.add_observation(make_observation(view, JET), now=5.0)
    pipeline.run_transfers(report_callback)

    assert message_types == [FusedScene, *[Labels] * 3, AgreementUpdate, Transfer, PatchReport]
    assert all(view.cache.add_labels.call_args.args[0].view == name for name, view in views.items())
    agreement_counts, now = policy.process_scene.call_args.args
    assert (agreement_counts.views, now) == (("a", "b", "c"), 5.0)
    views["c"].run_transfer.assert_called_once_with(transfer)
    policy.handle_report.assert_called_once_with(replace(report, seconds=0.0))
    report_callback.assert_called_once_with(replace(report, seconds=0.0))


def test_flush_fuses_an_incomplete_scene_before_its_deadline(views, fusion_service):
    transport = Mock(side_effect=lambda message: message)
    pipeline = Pipeline(views, fusion_service, transport=transport)
    pipeline.add_observation(make_observation("a", JET), now=5.0)
    pipeline.process_timeouts(now=5.1)
    transport.assert_not_called()
    pipeline.flush_fusion(now=5.1)
    assert transport.call_args.args[0].detections.names == ["jet"]
