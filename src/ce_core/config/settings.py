"""Node settings. Each class defines a section of the fleet file and a node's ROS parameters."""

import re
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from ce_core.detections import DEFAULT_MIN_SCORE
from ce_core.geometry.homography import ViewTransform

MAX_SCALE = 8.0
TOPIC_PATTERN = r"(?a)/?[^\W\d]\w*(/[^\W\d]\w*)*"


def create_pattern_validator(pattern: str, expected: str) -> AfterValidator:
    def check_pattern(text: str) -> str:
        if len(text) > 200 or not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {expected}")
        return text

    return AfterValidator(check_pattern)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, raw_settings: object) -> object:
        if isinstance(raw_settings, dict):
            return {key: value for key, value in raw_settings.items() if value is not None}
        return {} if raw_settings is None else raw_settings


def _check_origin(origin: tuple[float, ...]) -> tuple[float, ...]:
    if origin and not (len(origin) in (2, 3) and abs(origin[0]) <= 90 and abs(origin[1]) <= 180):
        raise ValueError(
            f"expected latitude and longitude in degrees and an optional altitude, got {origin}"
        )
    return origin


def _check_vector3(numbers: tuple[float, ...]) -> tuple[float, ...]:
    if len(numbers) not in (0, 3):
        raise ValueError(f"expected three numbers, got {len(numbers)}")
    return numbers


OptionalTopic = Annotated[str, create_pattern_validator(f"{TOPIC_PATTERN}|", "a ROS topic name")]
Origin = Annotated[tuple[float, ...], AfterValidator(_check_origin)]
OptionalVector3 = Annotated[tuple[float, ...], AfterValidator(_check_vector3)]


class PresetSettings(Settings):
    preset: Literal["default", "paper"] = Field(
        default="default",
        description="paper uses the published method, without patch validation or rollback.",
    )


class DetectorSettings(Settings):
    scale: float = Field(
        default=0.0, ge=0, le=MAX_SCALE, description="Input scale; 0 uses the model's scale."
    )
    gsd: float = Field(
        default=0.0,
        ge=0,
        le=1e4,
        description="Ground sample distance (m/pixel); sets the input scale.",
    )
    min_score: float = Field(
        default=DEFAULT_MIN_SCORE,
        ge=0,
        le=1,
        description="Score threshold for `detections` and `annotated`.",
    )
    device: Literal["auto", "cpu", "cuda", "reference"] = Field(
        default="auto", description="cpu (int8), cuda, reference (float32 torch), or auto."
    )
    threads: int = Field(default=0, ge=0, le=1024, description="CPU threads; 0 uses all cores.")
    reliability: Literal["auto", "reliable", "best_effort"] = Field(
        default="auto", description="QoS of the image subscription; auto matches the publisher."
    )


class NavigationSettings(Settings):
    """Settings that localise a moving camera. Without `pose`, the view is static."""

    pose: OptionalTopic = Field(
        default="", description="The drone's PoseStamped or Odometry topic."
    )
    camera_info: OptionalTopic = Field(
        default="", description="CameraInfo topic; by default the image topic's sibling."
    )
    fov: float = Field(
        default=0.0,
        ge=0,
        lt=180,
        description="Horizontal field of view in degrees; overrides camera_info.",
    )
    mount: OptionalVector3 = Field(
        default=(), description="The camera's roll, pitch and yaw in degrees; pitch 90 is down."
    )
    mount_offset: OptionalVector3 = Field(
        default=(), description="The camera's offset from the body: metres forward, left, up."
    )
    gimbal: OptionalTopic = Field(default="", description="The gimbal's attitude topic.")
    gimbal_frame: Literal["body", "level", "world"] = Field(
        default="body", description="The reference frame of the gimbal's attitude."
    )
    gimbal_axes: Literal["flu", "frd"] = Field(
        default="flu", description="Forward, left, up as in ROS, or forward, right, down."
    )
    fix: OptionalTopic = Field(
        default="", description="NavSatFix topic, used to estimate the pose frame's origin."
    )
    origin: Origin = Field(
        default=(), description="Latitude, longitude and altitude of the pose frame; overrides fix."
    )
    elevation: float | None = Field(
        default=None, description="The ground's altitude; by default the origin's altitude."
    )
    camera_offset: float = Field(
        default=0.0, description="Seconds by which image stamps are ahead of pose stamps."
    )

    @model_validator(mode="after")
    def _check_pose(self) -> "NavigationSettings":
        explicit_keys = self.model_dump(
            include=set(NavigationSettings.model_fields), exclude_defaults=True
        )
        if explicit_keys and not self.pose:
            raise ValueError(
                f"{next(iter(explicit_keys))} applies to a moving camera and requires a pose topic"
            )
        if self.elevation is not None and len(self.origin) == 2:
            raise ValueError(
                f"elevation={self.elevation:g} requires an altitude in origin={self.origin}"
            )
        return self


class FusionSettings(Settings):
    tolerance: float = Field(
        default=0.05,
        ge=0,
        le=60,
        description="Maximum stamp difference within a scene, in seconds.",
    )
    deadline: float = Field(
        default=1.0, ge=0.01, le=600, description="Timeout for a scene's missing views, in seconds."
    )
    min_score: float = Field(
        default=DEFAULT_MIN_SCORE, ge=0, le=1, description="Score threshold for `fused` and maps."
    )
    frame_id: str = Field(default="fleet", description="Name of the shared frame.")
    origin: Origin = Field(
        default=(), description="The map's origin; by default the first drone's origin."
    )


class PolicySettings(Settings):
    enabled: bool = Field(
        default=True, description="False disables the policy and automatic patching."
    )
    seed: int = Field(default=0, ge=0, le=2**31, description="Seeds the DQN and its exploration.")


class SourceSettings(Settings):
    rate: float = Field(default=2.0, ge=0.01, le=1000, description="Scenes per second.")
    loop: bool = Field(default=True, description="False plays each scene once, in name order.")


class ViewFusionSettings(Settings):
    """The per-view settings of the fusion node."""

    rotation: float = Field(
        default=0.0, description="The view's counter-clockwise rotation, in degrees."
    )
    homography: tuple[float, ...] = Field(
        default=(), description="Row-major 3x3 matrix from the view's pixels to the shared frame."
    )
    weight: float = Field(default=1.0, ge=1e-6, le=1e6, description="The view's weight in fusion.")
    clock_offset: float = Field(
        default=0.0, ge=-4e9, le=4e9, description="Seconds by which the view's stamps are ahead."
    )
    position_error: float = Field(
        default=2.0, ge=0.01, le=1000, description="Standard deviation of the position, in metres."
    )
    attitude_error: float = Field(
        default=2.0, ge=0.01, le=45, description="Standard deviation of the attitude, in degrees."
    )

    @field_validator("homography", mode="before")
    @classmethod
    def _flatten_rows(cls, value: object) -> object:
        if isinstance(value, list) and all(isinstance(row, list) for row in value):
            return [number for row in value for number in row]
        return value

    @model_validator(mode="after")
    def _check_homography(self) -> "ViewFusionSettings":
        if self.homography and self.rotation:
            raise ValueError(f"rotation={self.rotation:g} and homography are mutually exclusive")
        if len(self.homography) not in (0, 9):
            raise ValueError(f"homography must have 9 numbers, got {len(self.homography)}")
        if self.homography and np.linalg.matrix_rank(np.reshape(self.homography, (3, 3))) < 3:
            raise ValueError(f"homography={self.homography} is singular")
        return self

    @property
    def view_transform(self) -> ViewTransform:
        return ViewTransform(self.rotation, self.homography)


PRUNING_GOALS = ("ratio", "macs", "latency", "speedup")


class PruningSettings(Settings):
    """Without a goal, pruning seeks the fastest model within `tolerance` of the original
    accuracy."""

    ratio: float = Field(default=0.0, ge=0, lt=1, description="Goal: fraction of filters to prune.")
    macs: float = Field(
        default=0.0,
        ge=0,
        description="Goal: multiply-adds per frame; up to 1, a fraction of the original.",
    )
    latency: float = Field(default=0.0, ge=0, description="Goal: milliseconds per frame.")
    speedup: float = Field(default=0.0, ge=0, description="Goal: speed relative to the original.")
    floor: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="Minimum accuracy or mAP50 under any goal; 0 disables it.",
    )
    tolerance: float = Field(
        default=0.01,
        ge=0,
        le=1,
        description="Maximum accuracy loss without a goal, or in a live view.",
    )
    minutes: float = Field(default=15.0, ge=0.01, le=10_000, description="Time limit of the run.")
    tuning: bool = Field(default=True, description="False prunes without fine-tuning.")
    sample: float = Field(
        default=0.3, gt=0, le=1, description="Fraction of the UAVs sampled per round."
    )
    quorum: float = Field(
        default=0.5,
        gt=0,
        le=1,
        description="Fraction of the sampled UAVs that must reply in a round.",
    )
    deadline: float = Field(
        default=120.0, ge=1, le=86_400, description="Timeout of a round, in seconds."
    )
    seed: int = Field(default=0, ge=0, le=2**31, description="Seeds splits, samples and batches.")

    @property
    def goal(self) -> str:
        return next((name for name in PRUNING_GOALS if getattr(self, name)), "")

    @model_validator(mode="after")
    def _check_goal(self) -> "PruningSettings":
        if len(goals := [name for name in PRUNING_GOALS if getattr(self, name)]) > 1:
            values = " and ".join(f"{name}={getattr(self, name):g}" for name in goals)
            raise ValueError(f"{values} are mutually exclusive; set one goal")
        if 0 < self.speedup <= 1:
            raise ValueError(f"speedup={self.speedup:g} must be greater than 1")
        return self
