"""`ce doctor`: prints the results of the environment checks."""

from dataclasses import asdict
from pathlib import Path

import typer

from ce_cli.output import print_json, print_result
from ce_console.environment_checks import run_environment_checks


def run_doctor(fleet_path: Path | None, *, as_json: bool) -> None:
    fleet = None
    if fleet_path:
        # Imported here, so that a missing pydantic is otherwise reported as a failed check.
        from ce_core.config.fleet import load_fleet

        fleet = load_fleet(fleet_path)
    results = run_environment_checks(fleet)
    all_passed = all(result.ok for result in results if result.required)
    if as_json:
        print_json({"ok": all_passed, "checks": list(map(asdict, results))})
    else:
        for result in results:
            status = "ok" if result.ok else "FAULT" if result.required else "absent"
            print_result(f"{status:7}{result.name:15}{result.text}")
    raise typer.Exit(not all_passed)
