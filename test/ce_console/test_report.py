import re

from ce_console.report import write_report
from ce_core.protocols import CANCELLED_REASON, PatchReport
from ce_policy.run_log import Decision, RequestState, RunLog


def test_cancelled_and_unfinished_requests_are_listed_and_not_counted_as_refused(tmp_path):
    run_log = RunLog()
    run_log.record_round(1, 8, {"a": 0.5, "b": 0.5, "c": 0.5})
    outcomes = {"a": CANCELLED_REASON, "b": RequestState.UNFINISHED, "c": RequestState.NO_REPORT}
    for view, outcome in outcomes.items():
        run_log.decisions.append(Decision(1, view, None, 0.5, None, 0.4, "sensor", outcome=outcome))
    run_log.record_report(1, PatchReport("a", 1, "sensor", "", False, CANCELLED_REASON))
    run_log.save(tmp_path / "result.xlsx")
    write_report(tmp_path / "report.html", "title", [], RunLog.load(tmp_path / "result.xlsx"))
    page = " ".join((tmp_path / "report.html").read_text().split())
    assert "Refused: 0. Cancelled: 1. Unfinished: 2." in page
    rows = re.findall(r"<tr><td>(\w)<td[^>]*>sensor <td[^>]*>([^<]+?) ?<td", page)
    assert rows == list(outcomes.items())
