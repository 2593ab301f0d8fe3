"""Writes the lock files and requirements.txt from pyproject.toml. `make lock` runs it."""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
HEADER = "# Generated from pyproject.toml by `make lock`. Do not edit.\n"


def resolve_requirements(requirements: list[str], python_version: str) -> str:
    """The latest versions that satisfy `requirements` on x86-64 Linux, one pin a line."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-header", "--no-annotate"]
    command += ["--python-version", python_version, "--python-platform", "x86_64-manylinux_2_35"]
    command += ["--no-python-downloads"]
    return subprocess.check_output(command, input="\n".join(requirements), text=True)


def main() -> None:
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    dependencies, groups = config["project"]["dependencies"], config["dependency-groups"]
    extras = [name for own in config["project"]["optional-dependencies"].values() for name in own]
    build = [*config["build-system"]["requires"], *groups["build"]]
    without_ros = [name for name in dependencies if not name.startswith("ros-")]
    without_torch = [name for name in dependencies if not name.startswith("torch")]
    contents = {
        "requirements.txt": "".join(f"{name}\n" for name in without_ros),
        "requirements.lock": resolve_requirements(
            [*dependencies, *extras, *build, *groups["test"]],
            (ROOT / ".python-version").read_text().strip(),
        ),
        "test/jazzy.lock": resolve_requirements([*without_torch, *groups["jazzy"]], "3.12"),
    }
    for name, text in contents.items():
        (ROOT / name).write_text(HEADER + text)


if __name__ == "__main__":
    main()
