from openpyxl import load_workbook

from ce_core.protocols import PatchReport
from ce_policy.run_log import MAX_ROWS, Decision, GroundTruthScore, RunLog


def test_run_log_round_trips_and_names_stay_text(tmp_path):
    run_log = RunLog()
    run_log.record_round(1, 8, {"a": 0.5, "b": float("nan")})
    run_log.decisions.append(Decision(1, "=1+1", "bell\a", 0.5, 1, 0.5, "skip", 1, 0))
    report = PatchReport("a", 1, "class", "jet", True, "applied", patch="12", model="34")
    run_log.record_report(1, report)
    run_log.save(tmp_path / "result.xlsx")
    cell = load_workbook(tmp_path / "result.xlsx")["decisions"]["B2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    loaded = RunLog.load(tmp_path / "result.xlsx")
    assert (loaded.agreement, loaded.patches) == (run_log.agreement, run_log.patches)
    assert loaded.decisions[0].class_name == "bell\ufffd"


def test_long_run_keeps_the_newest_rows():
    run_log = RunLog()
    for round_number in range(MAX_ROWS + 5):
        run_log.record_round(round_number, 0, {"a": 1.0})
    assert (len(run_log.agreement), run_log.agreement[0].round) == (MAX_ROWS, 5)


def test_truth_sheet_without_the_healthy_column_loads(tmp_path):
    RunLog().save(path := tmp_path / "result.xlsx")
    workbook = load_workbook(path)
    workbook["truth"].delete_cols(4)
    workbook["truth"].append(["a", 0.5, 0.8])
    workbook.save(path)
    [score] = RunLog.load(path).truth
    assert score == GroundTruthScore("a", 0.5, 0.8) and score.recovered_fraction is None
