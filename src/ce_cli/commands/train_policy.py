"""`ce train-policy`: trains the DQN and prints its comparison with baseline policies."""

from pathlib import Path

from ce_cli.output import create_table, print_result, print_status, stdout_console
from ce_core.output_kinds import POLICY
from ce_core.outputs import claim_output_directory, claim_output_file
from ce_experiments.policy_training.runner import SEED_COUNT, train_policy


def run_train_policy(output_path: Path, case_directory: Path) -> None:
    with claim_output_file(output_path, POLICY), claim_output_directory(case_directory):
        comparison = train_policy(output_path, case_directory, print_status)
    rows = []
    for name, outcomes in comparison.outcomes.items():
        scaled_outcomes = outcomes * (100, 1, 100)  # Gain and return are shown in mAP50 points.
        rows.append(
            [name, *(f"{column.mean():.2f} ± {column.std():.2f}" for column in scaled_outcomes.T)]
        )
    print_result(f"on held-out fault types, with one faulty view of four, over {SEED_COUNT} seeds")
    stdout_console.print(create_table(["policy", "true mAP50 gain", "CPU seconds", "return"], rows))
    print_result(f"deficit thresholds: {comparison.thresholds}; wrote seed 0 to {output_path}")
