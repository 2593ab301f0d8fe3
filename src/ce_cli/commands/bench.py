"""`ce bench`: runs the benchmarks and prints their tables."""

from pathlib import Path

from ce_cli.output import create_table, print_json, print_result, print_status, stdout_console
from ce_experiments.benchmark.suite import ResultRow, run_benchmarks

_COLUMN_FORMATS = {"median_ms": ".1f", "p99_ms": ".1f", "ratio": ".2f", "megabytes": ".0f"}


def run_bench(
    image_directory: Path | None,
    model_path: Path | None,
    benchmark_names: list[str],
    baseline_python: Path | None,
    checkpoint_path: Path | None,
    thread_count: int,
    round_count: int,
    *,
    as_json: bool,
) -> None:
    results = run_benchmarks(
        image_directory,
        model_path,
        benchmark_names,
        baseline_python,
        checkpoint_path,
        thread_count,
        round_count,
        report_callback=print_status,
        table_callback=(lambda title, rows: None) if as_json else _print_table,
    )
    if as_json:
        print_json(results)


def _print_table(title: str, rows: list[ResultRow]) -> None:
    cells = [
        [
            row["name"],
            *(
                format(row[key], format_spec) if row[key] else ""
                for key, format_spec in _COLUMN_FORMATS.items()
            ),
        ]
        for row in rows
    ]
    stdout_console.print(create_table([title, "median ms", "99th", "ratio", "MB"], cells))
    for row in rows:
        if row["remark"]:
            print_result(f"  {row['name']}: {row['remark']}")
    print_result("")
