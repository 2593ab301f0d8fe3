"""Runs benchmark cases in interleaved rounds, so that drift in CPU speed affects all equally."""

import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ce_core.errors import InputError
from ce_experiments.benchmark import worker

INPUT_COUNT = 40
DEFAULT_RUNS_PER_ROUND = 10
_OFFLINE_ENVIRONMENT = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


@dataclass
class BenchmarkResult:
    name: str
    durations_ms: list[float] = field(default_factory=list)
    peak_megabytes: float | None = None
    """The peak resident memory of its process."""
    comment: str = ""


@dataclass(frozen=True)
class BenchmarkCase:
    result: BenchmarkResult
    time_inputs: Callable[[list[int]], list[float]] | None
    """Maps input indices to durations in milliseconds. None if the case is skipped."""
    runs_per_round: int = DEFAULT_RUNS_PER_ROUND


@dataclass(frozen=True, eq=False)
class BenchmarkRunner:
    work_directory: Path
    images: list[np.ndarray]
    model_path: Path
    checkpoint_path: Path | None
    baseline_python: Path
    thread_count: int
    round_count: int

    def save_inputs(self, inputs: Sequence[np.ndarray]) -> Path:
        (input_directory := self.work_directory / uuid.uuid4().hex).mkdir()
        for index, array in enumerate(inputs):
            np.save(input_directory / f"{index}.npy", array)
        return input_directory

    @contextmanager
    def start_case(
        self,
        name: str,
        workload_factory: Any,
        input_directory: Path,
        *arguments: Any,
        is_baseline: bool = False,
        runs_per_round: int = DEFAULT_RUNS_PER_ROUND,
    ) -> Iterator[BenchmarkCase]:
        """Start a worker process for `workload_factory`, which is a function of `worker`.

        With `is_baseline`, the process runs under `baseline_python`.
        """
        worker_arguments = json.dumps(
            [workload_factory.__name__, input_directory, self.thread_count, *arguments], default=str
        )
        command = [
            str(self.baseline_python) if is_baseline else sys.executable,
            worker.__file__,
            worker_arguments,
        ]
        environment = {
            "OMP_NUM_THREADS": str(self.thread_count),
            "YOLO_CONFIG_DIR": str(self.work_directory),
        }
        result, log_path = BenchmarkResult(name), self.work_directory / f"{uuid.uuid4().hex}.log"
        with (
            log_path.open("w") as log_file,
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                cwd=self.work_directory,
                env={**os.environ, **_OFFLINE_ENVIRONMENT, **environment},
                text=True,
            ) as process,
        ):

            def read_response() -> Any:
                if process.stdout and (line := process.stdout.readline()):
                    return json.loads(line)
                last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                raise InputError(f"{name} failed: {last_line}")

            def time_inputs(indices: list[int]) -> list[float]:
                print(indices, file=process.stdin, flush=True)
                durations_ms: list[float] = read_response()
                result.peak_megabytes = read_peak_megabytes(process.pid)
                return durations_ms

            skip_reason = read_response()
            result.comment = skip_reason and f"skipped: {skip_reason}"
            yield BenchmarkCase(result, None if skip_reason else time_inputs, runs_per_round)

    def run_cases(self, *case_contexts: Any) -> list[BenchmarkResult]:
        """Time the `BenchmarkCase` of each context. Each round starts with an untimed warm-up."""
        with ExitStack() as stack:
            cases: list[BenchmarkCase] = [stack.enter_context(context) for context in case_contexts]
            for round_index in range(self.round_count):
                for case in cases:
                    indices = range(
                        round_index * case.runs_per_round - 1,
                        (round_index + 1) * case.runs_per_round,
                    )
                    if case.time_inputs:
                        case.result.durations_ms += case.time_inputs(
                            [index % INPUT_COUNT for index in indices]
                        )[1:]
        return [case.result for case in cases]


def read_peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024e-6
