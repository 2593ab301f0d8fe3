"""Prints the resident memory of each node of a running fleet, once a minute.

Usage: python benchmarks/soak.py IMAGE_DIRECTORY NEW_DIRECTORY MINUTES [MODEL]

Three views play the images at 2 Hz. One is hazy for five minutes in every ten, so that patches are
trained and rolled back throughout the run.
"""

import sys
import time
from pathlib import Path

from ce_core.config.deployment import create_node_specs
from ce_core.config.fleet import Fleet
from ce_core.files import write_atomically
from ce_core.images import encode_image, list_images, read_image
from ce_fleet.supervisor.running_fleet import run_fleet
from ce_policy.run_log import RunLog
from ce_sim.faults import add_haze


def read_resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024e-6


def main(image_directory: Path, output_directory: Path, minutes: int, model: str | None) -> None:
    def write_hazy_images(density: float) -> None:
        for path in list_images(image_directory):
            hazy_path = (
                output_directory / "hazy" / path.relative_to(image_directory).with_suffix(".jpg")
            )
            write_atomically(hazy_path, encode_image(add_haze(read_image(path), density), ".jpg"))

    output_directory.mkdir()
    write_hazy_images(0.8)
    views = {
        "a": {"folder": image_directory},
        "b": {"folder": image_directory},
        "c": {"folder": output_directory / "hazy"},
    }
    fleet = Fleet.model_validate(
        {"views": views, "output": output_directory, "model": model, "domain": 74}
    )
    specs = create_node_specs(fleet, list(views), include_ground=True)
    print("minute", "scenes", *(spec.path for spec in specs), sep="\t")
    with run_fleet(fleet, specs) as running_fleet:
        start_time = time.monotonic()
        for minute in range(1, minutes + 1):
            running_fleet.spin_until(lambda: False, start_time + 60 * minute - time.monotonic())
            sizes = (
                f"{read_resident_megabytes(running_fleet.get_process(spec.path).pid):.0f}"
                for spec in specs
            )
            print(
                minute,
                running_fleet.get_status_value("fusion", "scenes"),
                *sizes,
                sep="\t",
                flush=True,
            )
            if minute % 5 == 0:
                write_hazy_images(0.0 if minute % 10 else 0.8)
    for report in RunLog.load(output_directory / "result.xlsx").patches:
        print(report.view, report.remedy, report.reason)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), next(iter(sys.argv[4:]), None))
