"""`ce generate`: writes synthetic airport scenes as a COCO data set."""

from pathlib import Path

import typer

from ce_cli.batch import ignore_repeated_interrupts
from ce_cli.output import print_result, print_status, track_progress
from ce_core.images import list_images
from ce_core.outputs import claim_empty_directory
from ce_sim.export import write_scenes
from ce_sim.scene_sequence import generate_scenes


def run_generate(
    output_directory: Path, scene_counts: tuple[int, int, int], side_pixels: int, first_seed: int
) -> None:
    scenes, total_count = generate_scenes(scene_counts, side_pixels, first_seed), sum(scene_counts)
    seeds = track_progress(range(first_seed, first_seed + total_count), "generating")
    with claim_empty_directory(output_directory), ignore_repeated_interrupts():
        try:
            write_scenes(output_directory, zip(seeds, scenes, strict=True))
        except KeyboardInterrupt:
            count = len(list_images(output_directory))
            print_status(
                f"interrupted; wrote {count} of {total_count} scenes to {output_directory}"
            )
            raise typer.Exit(130) from None
    print_result(f"wrote {total_count} scenes to {output_directory}")
