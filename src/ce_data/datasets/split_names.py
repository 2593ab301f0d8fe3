"""Recognises train, val and test in directory and file names."""

from __future__ import annotations

import re
from collections.abc import Sequence

_SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_IGNORED_WORD_PATTERN = re.compile(
    r"images?|imgs?|labels?|annotations?|anns?|instances|coco|json|txt|set|data|split|part|dev"
)


def parse_split_name(name: str) -> str | None:
    """Parse names like 'valid', 'instances_val2017.json' or 'train_images', not 'train_station'."""
    words = [
        word
        for word in re.findall(r"[^\W\d_]+", name.lower())
        if not _IGNORED_WORD_PATTERN.fullmatch(word)
    ]
    splits = {_SPLIT_ALIASES[word] for word in words if word in _SPLIT_ALIASES}
    return _SPLIT_ALIASES.get(words[-1]) if len(splits) == 1 else None


def find_path_split(path_parts: Sequence[str]) -> str | None:
    """Return the split named by the deepest path component that names one."""
    return next(filter(None, map(parse_split_name, reversed(path_parts))), None)
