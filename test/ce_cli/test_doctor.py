import json

from builders import run_ce
from ce_core.keys import load_key


def run_doctor(*arguments, expected_status=0):
    report = json.loads(
        run_ce("doctor", *arguments, "--json", expected_status=expected_status).stdout
    )
    assert report["ok"] == (not expected_status)
    return {check["name"]: check for check in report["checks"]}


def test_reports_runtime_transport_and_key_fingerprint(detector, tmp_path):
    (fleet := tmp_path / "fleet.yaml").write_text(
        "key: k\ndomain: 7\nground_host: 10.0.0.1\ndetector: {device: cpu}\nviews: {a: {}}"
    )
    key, checks = load_key(tmp_path / "k"), run_doctor(fleet)
    assert f"{detector.model.identity} runs in int8 on OpenVINO" in checks["runtime"]["text"]
    assert checks["transport"]["text"] == "domain 7, with 10.0.0.1"
    assert key.fingerprint in checks["key"]["text"] and key.secret.hex() not in str(checks)


def test_broken_library_is_reported_and_other_checks_still_run(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch.so: not found')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("ROS_HOME", str(tmp_path / "home"))
    checks = run_doctor(expected_status=1)
    assert (checks["training"]["ok"], checks["training"]["text"]) == (
        False,
        "libtorch.so: not found",
    )
    assert checks["ros"]["ok"] and not (tmp_path / "home").exists()
