"""`ce inspect`: prints the description of a bag, data set, model or patch."""

from pathlib import Path
from typing import Any

from ce_cli.batch import collect_input_errors
from ce_cli.output import create_table, print_json, print_result, stdout_console
from ce_console.inspection import describe_path


def run_inspect(path: Path, *, as_json: bool) -> None:
    with collect_input_errors() as on_error:
        (print_json if as_json else _print_description)(describe_path(path, on_error))


def _print_description(description: dict[str, Any]) -> None:
    objects, notes = description.pop("objects", None), description.pop("notes", [])
    topics, views = description.pop("topics", {}), description.pop("views", {})
    for key, value in description.items():
        text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        print_result(f"{key}: {text if text != '' else 'none'}")
    if objects:
        stdout_console.print(create_table(["class", "objects"], objects.items()))
    for name, topic in topics.items():
        print_result(f"{name}: {topic['count']} of {topic['type']}")
    for name, view in views.items():
        print_result(f"view {name}: {', '.join(f'{key} {value}' for key, value in view.items())}")
    for text in notes:
        print_result(f"note: {text}")
