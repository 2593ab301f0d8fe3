"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

NamespaceOption = Annotated[str, Option(help="The ROS namespace that the fleet runs in.")]
ModelOption = Annotated[Path | None, Option(help="Default: the bundled aircraft model.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
DomainOption = Annotated[
    int | None, Option(min=0, max=232, help="DDS domain. Default: an unused one, for isolation.")
]
