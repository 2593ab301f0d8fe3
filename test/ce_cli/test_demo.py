"""`ce demo` on live nodes, and its report in a browser."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from builders import run_ce
from ce_core.errors import InputError
from ce_detector.patching.rollback_monitor import ROLLED_BACK_REASON
from ce_experiments.demo import check_repairs
from ce_policy.run_log import GroundTruthScore, RunLog

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def demo(detector, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("demo")
    views = json.loads(
        run_ce("demo", "--out", output_directory, "--json", timeout_seconds=1800).stdout
    )["views"]
    return output_directory, views, RunLog.load(output_directory / "result.xlsx")


def test_patch_is_rolled_back_after_the_haze_and_every_view_loads_the_new_class(demo):
    output_directory, _, run_log = demo
    assert "east" in [
        report.view for report in run_log.patches if report.reason == ROLLED_BACK_REASON
    ]
    assert (
        len(
            {
                report.view
                for report in run_log.patches
                if report.remedy == "taught" and report.accepted
            }
        )
        == 4
    )
    assert (
        float(re.search(r"([0-9.]+) AP50", (output_directory / "report.html").read_text())[1]) > 50
    )
    assert (
        json.loads(run_ce("inspect", output_directory / "dqn.safetensors", "--json").stdout)["kind"]
        == "policy"
    )


def test_both_faulty_views_recover_and_no_view_degrades(demo):
    _, views, run_log = demo
    faults = {name: view["fault"] for name, view in views.items()}
    assert faults == {"north": None, "west": None, "south": "blur", "east": "haze"}
    scores = {score.view: score for score in run_log.truth}
    for name, view in views.items():
        assert list(view) == ["fault", "healthy", "before", "after"]
        assert view["after"] == pytest.approx(scores[name].map50_after)
        loss = view["healthy"] - view["before"]
        if view["fault"]:
            assert view["after"] - view["before"] >= loss / 2 > 0.03
        else:
            assert loss == 0
    assert all(score.map50_after >= score.map50_before - 0.01 for score in scores.values())
    assert scores["fused"].map50_after >= scores["north"].map50_after - 0.01


def test_recovery_below_half_of_the_loss_fails_the_demo():
    scores = [GroundTruthScore("east", 0.5, 0.71, 0.9), GroundTruthScore("fused", 0.8, 0.8, 0.9)]
    check_repairs(scores, Path("report.html"))
    with pytest.raises(
        InputError, match=r"^report.html: view south recovered 45% .* blur; [^\n]+$"
    ):
        check_repairs([*scores, GroundTruthScore("south", 0.5, 0.68, 0.9)], Path("report.html"))


def test_report_is_self_contained_and_fits_a_phone_screen(demo, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    output_directory, _, run_log = demo
    report_url = shutil.copy(output_directory / "report.html", tmp_path / "alone.html").as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests, console_messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", console_messages.append)
        page.goto(report_url)
        assert [url for url in requests if not url.startswith("data:")] == [report_url]
        assert console_messages == []
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
        top_coordinates = {image.bounding_box()["y"] for image in page.locator("#views img").all()}
        assert (page.locator("#views img").count(), len(top_coordinates)) == (4, 1)
        assert page.locator("#curves img").count() == 2
        assert "fused" in page.locator("#fused").inner_text()
        row_count = len(run_log.patches) + len(run_log.list_unanswered_requests())
        assert page.locator("#patches tbody tr").count() == row_count
        assert page.locator("#taught img").count() == 2
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
