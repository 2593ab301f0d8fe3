"""Reads user-written YAML, with limits on file size, nesting depth and alias expansion."""

from pathlib import Path
from typing import Any

import yaml

from ce_core.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
_CHARACTERS_PER_VALUE = 100  # A long scalar counts as one extra value per this many characters.


class TextLoader(yaml.BaseLoader):
    """Loads every scalar as a string, so that names such as `no` or `007` are not converted."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._depth = self._value_count = 0
        self._node_value_counts: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Count each alias at its expanded size, since a consumer of the document may copy it."""
        event, initial_count = self.peek_event(), self._value_count
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise create_yaml_error(f"is nested over {MAX_DEPTH} levels deep", event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._value_count += self._node_value_counts.get(node, 1)
        else:
            self._value_count += 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_VALUE
            self._node_value_counts[node] = self._value_count - initial_count
        if self._value_count > MAX_VALUES:
            raise create_yaml_error(
                f"has over {MAX_VALUES:,} values after alias expansion", event.start_mark
            )
        return node


def create_yaml_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def read_yaml(
    path: Path, loader_type: type[TextLoader] = TextLoader
) -> tuple[Any, yaml.Node | None]:
    """Return the document and its node tree, which has the line numbers."""
    with path.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_BYTES:,} bytes")
    try:
        loader = loader_type(data)
        tree = loader.get_single_node()
        return loader.construct_document(tree) if tree else None, tree
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from error
