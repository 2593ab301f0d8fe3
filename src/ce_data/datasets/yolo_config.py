"""The files that describe a YOLO data set: data.yaml, classes.txt and *.names."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ce_core.errors import InputError
from ce_core.files import make_absolute
from ce_core.formats.yaml_file import read_yaml
from ce_data.datasets.labels import contains_marker, parse_class_name, read_text
from ce_data.datasets.split_names import find_path_split, parse_split_name

YAML_SUFFIXES = (".yaml", ".yml")
_DEFAULT_CONFIG_STEMS = ("data", "dataset")
_MAX_PATH_LENGTH = 4096


@dataclass(frozen=True)
class YoloConfig:
    path: Path
    class_names: dict[int, str]
    split_paths: dict[str, list[Path]]
    """The image directories and list files of each split, omitting those that do not exist."""


def find_config(files: list[Path]) -> YoloConfig | None:
    """Find the data set's config among the files of one directory."""
    yaml_paths = [path for path in files if path.suffix.lower() in YAML_SUFFIXES]
    for path in yaml_paths:
        if path.stem.lower() in _DEFAULT_CONFIG_STEMS and (config := read_config(path)):
            return config
    configs = [config for path in yaml_paths if (config := _try_read_config(path))]
    if any(config.class_names != configs[0].class_names for config in configs):
        config_names = " and ".join(config.path.name for config in configs)
        raise InputError(
            f"{files[0].parent}: {config_names} declare different classes; pass one of them"
        )
    if configs:
        return configs[0]
    for path in files:
        if path.name.lower() == "classes.txt" or path.suffix.lower() == ".names":
            lines = [line for line in read_text(path).splitlines() if line.strip()]
            return YoloConfig(path, _parse_class_names(lines, path), {})
    return None


def read_config(path: Path) -> YoloConfig | None:
    """Return None for YAML without a `names` key."""
    document, _ = read_yaml(path)
    if not isinstance(document, dict) or "names" not in document:
        return None
    if "kpt_shape" in document:
        raise InputError(f"{path}: pose labels (kpt_shape) are not supported; export boxes instead")
    splits: dict[str, list[Path]] = {}
    base = str(document.get("path", ""))
    for key, value in document.items():
        if split := parse_split_name(key):
            entries = value if isinstance(value, list) else [value]
            resolved_paths = (
                _resolve_split_path(str(entry), base, path.parent) for entry in entries if entry
            )
            splits.setdefault(split, []).extend(
                candidate for candidate in resolved_paths if candidate
            )
    return YoloConfig(path, _parse_class_names(document["names"], path), splits)


def _try_read_config(path: Path) -> YoloConfig | None:
    try:
        return read_config(path)
    except InputError:
        if contains_marker(path, b"names:"):
            raise
        return None


def _parse_class_names(names: Any, path: Path) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(label): name for label, name in enumerate(names)}
    if not isinstance(names, dict) or not all(re.fullmatch(r"\d{1,18}", key) for key in names):
        raise InputError(f"{path}: 'names' must be a list, or map class numbers to names")
    return {
        int(key): parse_class_name(names[key], f"{path}: class {key}")
        for key in sorted(names, key=int)
    }


def _resolve_split_path(entry: str, base_path: str, config_directory: Path) -> Path | None:
    """Try the path's suffixes under `config_directory` first, since it is usually from another
    machine."""
    if len(base_path) + len(entry) > _MAX_PATH_LENGTH:
        return None
    declared_path = Path(base_path.replace("\\", "/"), entry.replace("\\", "/"))
    parts = [part for part in declared_path.parts if part not in ("/", "..")]
    entry_suffix = Path(entry.replace("\\", "/")).parts[-2:]
    # Truncating 'val/images' to 'images' would make every image a validation image.
    suffixes = [parts[start:] for start in range(len(parts))]
    candidates = [
        config_directory.joinpath(*suffix)
        for suffix in suffixes
        if find_path_split(suffix) or not find_path_split(entry_suffix)
    ]
    for candidate in (*candidates, make_absolute(config_directory / declared_path)):
        with suppress(OSError):  # The path may exist but be inaccessible.
            if candidate.exists():
                return candidate
    return None
