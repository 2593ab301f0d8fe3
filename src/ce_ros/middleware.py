"""Checks that the middleware is Fast DDS, and that it applies the profile that it is given."""

import ctypes
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from defusedxml import ElementTree

from ce_core.errors import InputError

PROFILE_VARIABLES = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"
"""Fast DDS 2 reads the first, and Fast DDS 3 reads the second."""

NO_BUILTIN_TRANSPORTS = {"FASTDDS_BUILTIN_TRANSPORTS": "NONE"}
"""Fast DDS ignores a profile that it cannot parse, and uses its built-in transports, which
multicast. With this setting it has no transport left, and fails to create the participant."""

_FAST_DDS_IMPLEMENTATIONS = "rmw_fastrtps_cpp", "rmw_fastrtps_dynamic_cpp"
_BUILTIN_TRANSPORTS_PATH = (
    ".//{*}participant[@is_default_profile='true']/{*}rtps/{*}useBuiltinTransports"
)


def select_fast_dds() -> str:
    """The value for RMW_IMPLEMENTATION. Raises `InputError` rather than replace the user's."""
    implementation = _get_requested_implementation()
    if implementation not in _FAST_DDS_IMPLEMENTATIONS:
        raise InputError(
            f"RMW_IMPLEMENTATION={implementation} cannot apply the Fast DDS profile that keeps the "
            "nodes on their hosts; unset it, or give `ce up` or `ros2 launch` a fleet file with "
            "`transport: system`"
        )
    return implementation


def get_fast_dds_version() -> int:
    """The major version that the RMW library links to. Version 3 renamed libfastrtps."""
    ctypes.CDLL(f"lib{select_fast_dds()}.so")
    return 3 if b"/libfastdds.so" in Path("/proc/self/maps").read_bytes() else 2


def get_profile_paths() -> list[Path]:
    """The profiles that the environment names, in the order of `PROFILE_VARIABLES`."""
    return [Path(path).absolute() for name in PROFILE_VARIABLES if (path := os.environ.get(name))]


@contextmanager
def enforce_profile() -> Iterator[None]:
    """Wraps the creation of a process's first node, which is when Fast DDS loads the profile.

    Raises `InputError` if the environment names a profile that cannot be applied. Either of
    `PROFILE_VARIABLES` is sufficient.
    """
    paths = get_profile_paths()
    if not paths or _get_requested_implementation() not in _FAST_DDS_IMPLEMENTATIONS:
        yield
        return
    os.environ.update(zip(PROFILE_VARIABLES, (str(paths[0]), str(paths[-1])), strict=True))
    if not any(map(_uses_builtin_transports, paths)):
        os.environ.update(NO_BUILTIN_TRANSPORTS)
    # rclpy emits this warning while it cleans up after the failure that is reported below.
    warnings.filterwarnings("ignore", "Failed to fini rosout publisher")
    try:
        yield
    except RuntimeError as error:
        if "failed to create participant" not in str(error):
            raise
        raise InputError(
            f"{paths[0]}: Fast DDS cannot apply this transport profile; its log names the invalid "
            "element, unresolved host name or unavailable port"
        ) from error


def _get_requested_implementation() -> str:
    return os.environ.get("RMW_IMPLEMENTATION") or _FAST_DDS_IMPLEMENTATIONS[0]


def _uses_builtin_transports(path: Path) -> bool:
    try:
        setting: str = ElementTree.parse(path).findtext(_BUILTIN_TRANSPORTS_PATH, "true")
    except (OSError, ElementTree.ParseError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{path}: cannot read this transport profile: {cause}") from error
    return setting.strip() != "false"
