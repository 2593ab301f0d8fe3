"""The ROS parameters of the detector node."""

from typing import Annotated

from pydantic import Field

from ce_core.config.settings import (
    DetectorSettings,
    NavigationSettings,
    PresetSettings,
    create_pattern_validator,
)
from ce_ros.parameters import KeyFileSettings


class ReadOnlyParameters(PresetSettings, KeyFileSettings):
    """Parameters that cannot be changed at run time, even with the fleet's key."""

    model: str = Field(default="", description="Model file. Empty selects the bundled model.")
    view: Annotated[
        str, create_pattern_validator(r"(?!\.\.?$)[^/\x00]*", "a valid directory name")
    ] = Field(default="", description="View name. Empty selects the last part of the namespace.")
    patch_dir: str = Field(
        default="", description="Directory for stored patches. Empty selects one under ROS_HOME."
    )
    guard: str = Field(
        default="", description="Labelled images on which a patch must not lower mAP50."
    )
    autostart: bool = Field(default=True, description="Configure and activate at start-up.")


class Parameters(DetectorSettings, NavigationSettings):
    """Parameters that are read again whenever the node is configured."""
