"""Records the fault cases, trains the DQN on them, and compares it with baseline policies."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ce_core.errors import InputError
from ce_core.files import write_atomically
from ce_experiments.policy_training.case_recorder import record_case
from ce_experiments.policy_training.fault_scenarios import FAULT_SCENARIOS, FaultScenario
from ce_policy.cases import FaultCase
from ce_policy.training import compare_policies, train_dqn, tune_thresholds

SEED_COUNT = 5
_MAX_WORKERS = 8


@dataclass(frozen=True)
class PolicyComparison:
    outcomes: dict[str, np.ndarray]
    """By policy name, with shape (seeds, 3): mAP50 gain, CPU seconds and return."""
    thresholds: tuple[float, ...]
    """The deficit threshold of each patch type in the threshold baseline."""


def train_policy(
    output_path: Path, case_directory: Path, report_callback: Callable[[str], None]
) -> PolicyComparison:
    """Train `SEED_COUNT` networks, and save the one with seed 0 to `output_path`.

    Recorded cases are cached in `case_directory`, so an interrupted run resumes.
    `report_callback` runs in worker processes, so it must be picklable.
    """
    worker_count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(worker_count, context, initializer=_use_one_core)
    training_cases: list[FaultCase] = []
    test_cases: list[FaultCase] = []
    try:
        load_case = partial(_load_or_record_case, case_directory, report_callback)
        for scenario, case in zip(
            FAULT_SCENARIOS, pool.map(load_case, FAULT_SCENARIOS), strict=True
        ):
            (test_cases if scenario.is_test else training_cases).append(case)
        dqns = list(pool.map(partial(train_dqn, training_cases), range(SEED_COUNT)))
    finally:
        pool.shutdown(cancel_futures=True)
    dqns[0].save(output_path)
    return PolicyComparison(
        compare_policies(training_cases, test_cases, dqns), tune_thresholds(training_cases)
    )


def _load_or_record_case(
    case_directory: Path, report_callback: Callable[[str], None], scenario: FaultScenario
) -> FaultCase:
    path = case_directory / f"{scenario.name}.json"
    if not path.exists():
        write_atomically(path, record_case(scenario).to_json().encode())
        report_callback(f"recorded {scenario.name}")
    try:
        return FaultCase.from_json(path.read_text())
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is not a recorded case; choose another --work") from error


def _use_one_core() -> None:
    threadpool_limits(1)
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
