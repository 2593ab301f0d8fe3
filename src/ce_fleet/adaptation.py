"""Adapts one model per view to directories of unlabelled images, for `ce adapt`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ce_core.config.settings import ViewFusionSettings
from ce_core.detections import DEFAULT_MIN_SCORE, Detections
from ce_core.errors import InputError
from ce_core.files import PATCH_DIRECTORY_NAME, REPORT_FILE_NAME, RUN_LOG_FILE_NAME
from ce_core.formats.patch_file import Patch
from ce_core.images import read_image
from ce_core.outputs import claim_output_directory, rotate_outputs
from ce_core.protocols import MIN_REFERENCE_VIEWS, PatchReport
from ce_detector import Detector
from ce_detector.patching.cache import MAX_LABELLED_BYTES, MAX_LABELLED_FRAMES
from ce_detector.patching.guard import load_guard_set
from ce_fleet.offline import OfflineFleet, Scene
from ce_policy.factory import create_policy
from ce_policy.run_log import RunLog
from ce_sources.image_directories import list_scenes

_MIN_OCCUPIED_SCENES_PER_EMPTY_SCENE = 3

type _ScenePaths = dict[str, Path]
"""Image paths by view name."""
type _CachedScenes = list[tuple[_ScenePaths, Scene]]


@dataclass(frozen=True, kw_only=True)
class AdaptationSettings:
    """The mappings are keyed by view name."""

    model_path: Path
    image_directories: Mapping[str, Path]
    fusion_settings: Mapping[str, ViewFusionSettings]
    guard_paths: Mapping[str, Path]
    output_directory: Path
    max_rounds: int
    preset: str
    device: str
    seed: int


@dataclass(frozen=True)
class AdaptationResult:
    scene_count: int
    """Scenes in the input that have at least two views."""
    added_patches: dict[str, list[Patch]]
    """By view name, the patches that the input model did not have."""
    comparisons: list[dict[str, tuple[Path, Detections, Detections]]]
    """For each cached scene and view: the image, and its detections before and after patching."""
    run_log: RunLog


@contextmanager
def run_adaptation(
    settings: AdaptationSettings,
    *,
    track_progress: Callable[[Sequence[_ScenePaths]], Iterable[_ScenePaths]],
    status_callback: Callable[[str], None],
    error_callback: Callable[[InputError], None],
) -> Iterator[AdaptationResult | None]:
    """Write the models, patches and run log. Yields None if no image was readable.

    The output directory stays locked within the block, so that the caller can add a report.
    An unreadable image is passed to `error_callback` and skipped.
    """
    if settings.preset not in ("default", "paper"):
        raise InputError(f"preset={settings.preset!r} is neither 'default' nor 'paper'")
    scene_paths = _list_shared_scenes(settings.image_directories)
    if all(len(paths) <= MIN_REFERENCE_VIEWS for paths in scene_paths):
        status_callback(
            "note: no view can be patched, because identifying a faulty view requires a scene "
            f"with at least {MIN_REFERENCE_VIEWS + 1} views"
        )
    detector = Detector.load(settings.model_path, device=settings.device)
    input_paths = [settings.model_path, *settings.image_directories.values()]
    input_paths += [path for paths in scene_paths for path in paths.values()]
    for guard_path in settings.guard_paths.values():
        guard_set = load_guard_set(guard_path, detector.classes)
        input_paths += [guard_path, *(sample.path for sample in guard_set.samples)]

    with claim_output_directory(settings.output_directory):
        for old_path, new_path in _rotate_earlier_results(settings, input_paths).items():
            status_callback(f"note: renamed the earlier {old_path.name} to {new_path}")
        fleet = OfflineFleet(
            detector,
            settings.fusion_settings,
            settings.output_directory / PATCH_DIRECTORY_NAME,
            guard_paths=settings.guard_paths,
            preset=settings.preset,
            seed=settings.seed,
        )
        scenes = _select_scenes(fleet, track_progress(scene_paths), error_callback)
        if scenes:
            yield _adapt_fleet(fleet, detector, scenes, len(scene_paths), settings, status_callback)
        else:
            yield None


def _list_shared_scenes(image_directories: Mapping[str, Path]) -> list[_ScenePaths]:
    scene_paths = [paths for paths in list_scenes(image_directories).values() if len(paths) > 1]
    if not scene_paths:
        first_directory = next(iter(image_directories.values()))
        raise InputError(f"{first_directory}: no image file name also occurs in another view")
    return scene_paths


def _rotate_earlier_results(
    settings: AdaptationSettings, input_paths: Iterable[Path]
) -> dict[Path, Path]:
    output_directory = settings.output_directory
    if (output_directory / "parameters").is_dir():
        raise InputError(
            f"{output_directory}: is a fleet's output directory; refusing to rename its patches"
        )
    names = [PATCH_DIRECTORY_NAME, RUN_LOG_FILE_NAME, REPORT_FILE_NAME]
    names += [f"{view}.safetensors" for view in settings.image_directories]
    return rotate_outputs([output_directory / name for name in names], input_paths)


def _adapt_fleet(
    fleet: OfflineFleet,
    base_detector: Detector,
    cached_scenes: _CachedScenes,
    scene_count: int,
    settings: AdaptationSettings,
    status_callback: Callable[[str], None],
) -> AdaptationResult:
    def forward_report(report: PatchReport) -> None:
        status_callback(
            f"{report.view}: {report.remedy} patch {report.reason} ({report.seconds:.1f} s)"
        )

    scenes = [scene for _, scene in cached_scenes]
    base_detectors = dict.fromkeys(fleet.views, base_detector)
    detections_before = [_decode_scene(scene, base_detectors) for scene in scenes]
    policy = create_policy(settings.preset, settings.seed, is_offline=True)
    fleet.adapt_views(scenes, policy, settings.max_rounds, forward_report)

    detectors = {view: adaptive_view.detector for view, adaptive_view in fleet.views.items()}
    added_patches = {}
    for view, detector in detectors.items():
        detector.model.save(settings.output_directory / f"{view}.safetensors")
        added_patches[view] = [
            patch for patch in detector.model.patches if patch not in base_detector.model.patches
        ]
    policy.run_log.save(settings.output_directory / RUN_LOG_FILE_NAME)
    comparisons = []
    for (paths, scene), before in zip(cached_scenes, detections_before, strict=True):
        after = _decode_scene(scene, detectors)
        comparisons.append({view: (paths[view], before[view], after[view]) for view in scene})
    return AdaptationResult(scene_count, added_patches, comparisons, policy.run_log)


def _decode_scene(scene: Scene, detectors: Mapping[str, Detector]) -> dict[str, Detections]:
    return {
        view: detectors[view].decode_detections(frame.frame_features)
        for view, frame in scene.items()
    }


def _select_scenes(
    fleet: OfflineFleet,
    scene_paths: Iterable[_ScenePaths],
    error_callback: Callable[[InputError], None],
) -> _CachedScenes:
    """Fuse every scene once, and return an evenly spaced subset that fits a view's frame cache."""
    scenes: _CachedScenes = []
    stride, occupied_count, empty_count = 1, 0, 0
    for paths in scene_paths:
        scene = {}
        for view, path in paths.items():
            try:
                scene[view] = fleet.extract_features(view, read_image(path))
            except InputError as error:
                error_callback(error)
        if not scene:
            continue
        vote, _ = fleet.fuse_scene(scene)
        # Empty scenes provide background examples, but must not displace scenes with objects.
        if len(vote.fused_detections.filter_by_score(DEFAULT_MIN_SCORE)):
            occupied_count += 1
        elif _MIN_OCCUPIED_SCENES_PER_EMPTY_SCENE * empty_count <= occupied_count:
            empty_count += 1
        else:
            continue
        if (occupied_count + empty_count - 1) % stride == 0:
            scenes.append((paths, scene))
        if (
            len(scenes) > 2 * MAX_LABELLED_FRAMES
            or _count_cache_bytes(scenes) > 2 * MAX_LABELLED_BYTES
        ):
            scenes, stride = scenes[::2], 2 * stride
    max_count_by_size = len(scenes) * MAX_LABELLED_BYTES // max(_count_cache_bytes(scenes), 1)
    selected_count = min(len(scenes), MAX_LABELLED_FRAMES, max(max_count_by_size, 1))
    return [scenes[index * len(scenes) // selected_count] for index in range(selected_count)]


def _count_cache_bytes(cached_scenes: _CachedScenes) -> int:
    """Return an upper bound on the size of these scenes in any one view's frame cache."""
    return sum(
        max(frame.frame_features.size_bytes for frame in scene.values())
        for _, scene in cached_scenes
    )
