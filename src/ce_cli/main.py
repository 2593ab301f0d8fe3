"""The `ce` command line. Each command imports its module when it runs, so `--help` is instant."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ce_cli.arguments.bench import bench
from ce_cli.arguments.common import DomainOption, JsonOption
from ce_cli.arguments.convert import export, import_
from ce_cli.arguments.flight import replay, sim
from ce_cli.arguments.patch import app as patch_app
from ce_cli.arguments.patch import set_
from ce_cli.arguments.prune import prune
from ce_core.errors import InputError, format_error

_START_TIME_SECONDS = time.monotonic()

app = typer.Typer(
    help="Detection, fusion and in-field repair for camera fleets.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(patch_app, name="patch")
for command in (set_, prune, replay, sim, import_, export, bench):
    app.command(command.__name__.rstrip("_"))(command)

DatasetArgument = Annotated[
    Path, Argument(help="COCO, Pascal VOC, FAIR1M, DOTA, YOLO, class directories or CIFAR-10.")
]
ModelArgument = Annotated[Path, Argument(help="A model file.")]
ScaleOption = Annotated[float | None, Option(help="Input scale; overrides the model's.")]
DeviceOption = Annotated[str, Option(help="auto, cpu (int8), cuda, or reference (float32 torch).")]
SeedOption = Annotated[int, Option(min=0, max=2**31, help="Random seed.")]


@app.command()
def demo(
    out: Annotated[Path, Option(help="Output directory.")] = Path("out/demo"),
    domain: DomainOption = None,
    json: JsonOption = False,
) -> None:
    """Run four live views, patch two faulty ones, revert the patches and learn a new class."""
    from ce_cli.commands.demo import run_demo

    run_demo(out, domain, as_json=json)


@app.command()
def up(
    fleet: Annotated[Path, Argument(help="A fleet file.")],
    view: Annotated[list[str] | None, Option(help="Start this view's nodes; repeatable.")] = None,
    ground: Annotated[bool, Option("--ground", help="Start fusion and the policy.")] = False,
    seconds: Annotated[float | None, Option(min=0, help="Stop after this many seconds.")] = None,
) -> None:
    """Run a fleet, or this host's part of it, until Ctrl-C."""
    from ce_cli.commands.up import run_up

    run_up(fleet, view or [], ground, seconds)


@app.command()
def train(
    data: DatasetArgument,
    out: Annotated[Path, Option(help="The model file to write.")],
    val: Annotated[Path | None, Option(help="Validation data. Default: DATA's val split.")] = None,
    minutes: Annotated[float, Option(min=0.01, help="Time limit for the whole command.")] = 15,
    steps: Annotated[int | None, Option(min=1, help="Step count; overrides --minutes.")] = None,
    arch: Annotated[
        str | None,
        Option(help="Detector: mobile (default), fast, paper. Classifier: resnet18, alexnet."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=2, max=4096, help="Default: from the network and the device.")
    ] = None,
    scale: Annotated[float | None, Option(min=0.01, max=8, help="Default: from DATA.")] = None,
    gsd: Annotated[float, Option(min=0, max=1e4, help="Metres per pixel in DATA, if known.")] = 0,
    zoom: Annotated[
        float,
        Option(
            min=0, max=3, help="Range of random zoom; use a low value if classes differ by size."
        ),
    ] = 0.3,
    backbone: Annotated[Path | None, Option(help="ImageNet weights, for offline use.")] = None,
    start: Annotated[Path | None, Option("--from", help="A detector to fine-tune.")] = None,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    seed: SeedOption = 0,
) -> None:
    """Train a detector from boxes, or a classifier from class directories. After an interruption,
    the same command resumes from its checkpoint."""
    from ce_cli.commands.train import run_train
    from ce_models.training.job import TrainingOptions

    options = TrainingOptions(
        dataset_path=data,
        output_path=out,
        validation_path=val,
        time_limit_minutes=minutes,
        step_count=steps,
        batch_size=batch_size,
        architecture=arch,
        scale=scale,
        gsd=gsd,
        zoom_range=zoom,
        backbone_path=backbone,
        initial_model_path=start,
        device=device,
        seed=seed,
        start_time_seconds=_START_TIME_SECONDS,
    )
    run_train(options)


@app.command("eval")
def evaluate(
    model: ModelArgument,
    data: DatasetArgument,
    scale: ScaleOption = None,
    ignore_type: Annotated[
        bool,
        Option("--ignore-type", help="Merge all classes, and report type accuracy separately."),
    ] = False,
    device: DeviceOption = "auto",
    json: JsonOption = False,
) -> None:
    """Precision, recall and AP50 for each class, or a classifier's accuracy."""
    from ce_cli.commands.evaluate import run_eval

    run_eval(model, data, scale, device, ignore_type=ignore_type, as_json=json)


@app.command()
def detect(
    inputs: Annotated[list[Path], Argument(help="Images or GeoTIFFs, or directories of them.")],
    model: Annotated[Path | None, Option(help="Default: the bundled aircraft model.")] = None,
    out: Annotated[Path | None, Option(help="Write a COCO .json, or a .geojson.")] = None,
    draw: Annotated[Path | None, Option(help="Directory for annotated images.")] = None,
    min_score: Annotated[float | None, Option(min=0, max=1, help="Default: 0.25.")] = None,
    scale: ScaleOption = None,
    gsd: Annotated[float | None, Option(min=1e-4, help="Metres per pixel; sets the scale.")] = None,
    device: DeviceOption = "auto",
    json: JsonOption = False,
) -> None:
    """Find objects in images of any size."""
    from ce_cli.commands.detect import run_detect

    run_detect(
        model,
        inputs,
        output_path=out,
        drawing_directory=draw,
        min_score=min_score,
        scale=scale,
        gsd=gsd,
        device=device,
        as_json=json,
    )


@app.command()
def adapt(
    model: ModelArgument,
    views: Annotated[
        list[str], Argument(help="Image directories. DIR@90: rotated 90° counter-clockwise.")
    ],
    out: Annotated[Path, Option(help="Directory for models, patches and reports.")],
    rounds: Annotated[int, Option(min=1, help="Maximum number of policy rounds.")] = 20,
    guard: Annotated[
        list[str] | None,
        Option(help="VIEW=DATA: labelled images on which no patch may lower accuracy."),
    ] = None,
    preset: Annotated[str, Option(help="default, or paper.")] = "default",
    device: DeviceOption = "auto",
    seed: SeedOption = 0,
    json: JsonOption = False,
) -> None:
    """Run detection, fusion and patching offline, without labels. Images with the same file name
    must show the same scene."""
    from ce_cli.commands.adapt import run_adapt

    run_adapt(model, views, out, rounds, guard or [], preset, device, seed, as_json=json)


@app.command()
def teach(
    model: ModelArgument,
    data: Annotated[Path, Argument(help="A few images, with every object of the class labelled.")],
    out: Annotated[Path, Option(help="The patch file to write.")],
    name: Annotated[
        str | None, Option("--class", help="Default: the class that MODEL lacks.")
    ] = None,
    keep: Annotated[Path | None, Option(help="Labelled images of the old classes.")] = None,
    val: Annotated[Path | None, Option(help="Validation data, scored before and after.")] = None,
    seconds: Annotated[float, Option(min=5, help="Time limit, excluding validation.")] = 28,
    steps: Annotated[int | None, Option(min=1, help="Step count; overrides --seconds.")] = None,
    device: DeviceOption = "auto",
    seed: SeedOption = 0,
) -> None:
    """Add a class from a few labelled boxes, or correct one, as a patch."""
    from ce_cli.commands.teach import run_teach
    from ce_detector.training.teaching_job import TeachingOptions

    options = TeachingOptions(
        dataset_path=data,
        class_name=name,
        old_class_dataset_path=keep,
        validation_path=val,
        time_limit_seconds=seconds,
        step_count=steps,
        seed=seed,
        start_time_seconds=_START_TIME_SECONDS,
    )
    run_teach(model, out, device, options)


@app.command("train-policy")
def train_policy(
    out: Annotated[Path, Option(help="The policy file to write.")],
    work: Annotated[Path, Option(help="Directory for the recorded cases.")] = Path("out/cases"),
) -> None:
    """Train the DQN on generated airports, and compare it with simpler policies."""
    from ce_cli.commands.train_policy import run_train_policy

    run_train_policy(out, work)


@app.command()
def paper(
    out: Annotated[Path, Option(help="Directory for tables and plots.")] = Path("out/paper"),
    seed: SeedOption = 0,
) -> None:
    """Rerun the paper's experiments on generated airports, with both presets."""
    from ce_cli.commands.paper import run_paper

    run_paper(out, seed)


@app.command()
def inspect(
    path: Annotated[Path, Argument(help="A data set, a model, a patch or a bag.")],
    json: JsonOption = False,
) -> None:
    """Describe a data set, a model, a patch or a bag."""
    from ce_cli.commands.describe import run_inspect

    run_inspect(path, as_json=json)


@app.command()
def generate(
    out: Annotated[Path, Argument(help="A new or empty directory.")],
    scenes: Annotated[int, Option(min=1, max=100_000, help="Number of plain images.")] = 100,
    varied: Annotated[int, Option(min=0, max=100_000, help="Additional randomised images.")] = 0,
    rendered: Annotated[int, Option(min=0, max=100_000, help="Additional Gazebo images.")] = 0,
    size: Annotated[
        int, Option(min=320, max=10_000, help="Image side in pixels, at 0.5 m per pixel.")
    ] = 800,
    seed: Annotated[int, Option(min=0, help="Seed of the first scene; it increments.")] = 0,
) -> None:
    """Generate labelled airports, as a COCO data set."""
    from ce_cli.commands.generate import run_generate

    run_generate(out, (scenes, varied, rendered), size, seed)


@app.command()
def doctor(
    fleet: Annotated[Path | None, Argument(help="A fleet file, for its model and key.")] = None,
    json: JsonOption = False,
) -> None:
    """Report the runtime, the transport and the key, and any missing dependency."""
    from ce_cli.commands.doctor import run_doctor

    run_doctor(fleet, as_json=json)


def main() -> None:
    # Fast DDS logs to descriptor 1, which would corrupt --json, so that goes to standard error.
    # Names may hold characters that the output encoding lacks, so these are escaped.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], "ce", standalone_mode=False))
    except typer.TyperException as error:
        print(f"error: {error.format_message()}", file=sys.stderr)
        sys.exit(2)
    except (InputError, OSError) as error:
        sys.exit(f"error: {format_error(error)}")


if __name__ == "__main__":
    main()
