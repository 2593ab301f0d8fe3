"""The log of agreement, decisions and patch reports, which is stored as result.xlsx."""

from __future__ import annotations

import io
import math
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any

from openpyxl import Workbook, load_workbook
from openpyxl.cell import WriteOnlyCell

from ce_core.files import write_atomically
from ce_core.protocols import PatchReport

MAX_ROWS = 10_000
"""Per sheet. The oldest rows are dropped, which bounds memory and file size on a long flight."""
_MIN_MAP50_LOSS = 0.01
_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class RequestState(StrEnum):
    """The outcome of a request that has no report. The values are stored in result.xlsx."""

    UNFINISHED = "unfinished"
    """The report has not arrived yet."""
    NO_REPORT = "no report"
    """The report timed out, or the view restarted."""


@dataclass(frozen=True)
class RoundAgreement:
    round: int
    scenes: int
    view: str
    agreement: float


@dataclass
class Decision:
    round: int
    view: str
    class_name: str | None
    edge: float
    """The view's agreement."""
    cloud: float | None
    gap: float
    """The view's deficit. `class_name` and `cloud` are set by the paper's policy only."""
    action: str
    epsilon: float | None = None
    reward: float | None = None
    outcome: RequestState | str | None = None
    """Of a request: its state until the report arrives, and then the report's `reason`."""

    def __post_init__(self) -> None:
        if self.outcome is not None and self.outcome in RequestState:
            self.outcome = RequestState(self.outcome)  # A loaded row holds a plain string.


@dataclass(frozen=True)
class RoundReport(PatchReport):
    round: int = 0


@dataclass(frozen=True)
class GroundTruthScore:
    """mAP50 against ground-truth labels, for runs that have them."""

    view: str
    map50_before: float
    map50_after: float
    map50_healthy: float | None = None
    """Of the unpatched model without the faults, if it was measured."""

    @property
    def recovered_fraction(self) -> float | None:
        """The fraction of the mAP50 loss recovered. None if the loss is unknown or below 0.01."""
        if self.map50_healthy is None or self.map50_healthy - self.map50_before < _MIN_MAP50_LOSS:
            return None
        return (self.map50_after - self.map50_before) / (self.map50_healthy - self.map50_before)


_SHEETS = {
    "agreement": RoundAgreement,
    "decisions": Decision,
    "patches": RoundReport,
    "truth": GroundTruthScore,
}


def _create_row_buffer() -> deque[Any]:
    return deque(maxlen=MAX_ROWS)


@dataclass
class RunLog:
    agreement: deque[RoundAgreement] = field(default_factory=_create_row_buffer)
    decisions: deque[Decision] = field(default_factory=_create_row_buffer)
    patches: deque[RoundReport] = field(default_factory=_create_row_buffer)
    truth: deque[GroundTruthScore] = field(default_factory=_create_row_buffer)

    def record_round(
        self, round_number: int, scene_count: int, agreement_by_view: dict[str, float]
    ) -> None:
        for view, agreement in agreement_by_view.items():
            if not math.isnan(agreement):
                self.agreement.append(RoundAgreement(round_number, scene_count, view, agreement))

    def record_report(self, round_number: int, report: PatchReport) -> None:
        self.patches.append(RoundReport(**asdict(report), round=round_number))

    def list_unanswered_requests(self) -> list[Decision]:
        """The requests that have no row in `patches`, since no report has arrived."""
        return [row for row in self.decisions if isinstance(row.outcome, RequestState)]

    def take_snapshot(self) -> RunLog:
        """Return a shallow copy that another thread can save."""
        return RunLog(*(getattr(self, name).copy() for name in _SHEETS))

    def save(self, path: Path) -> None:
        workbook = Workbook(write_only=True)
        for name, row_type in _SHEETS.items():
            sheet = workbook.create_sheet(name)
            sheet.freeze_panes = "A2"
            for column in "ABCDEFGHIJKLMNO":
                sheet.column_dimensions[column].width = 18
            sheet.append([column.name for column in fields(row_type)])
            for row in getattr(self, name):
                sheet.append(_create_cells(sheet, astuple(row)))
        stream = io.BytesIO()
        workbook.save(stream)
        write_atomically(path, stream.getvalue())

    @classmethod
    def load(cls, path: Path) -> RunLog:
        workbook, run_log = load_workbook(path), cls()
        for name, row_type in _SHEETS.items():
            rows = workbook[name].iter_rows(min_row=2, values_only=True)
            getattr(run_log, name).extend(row_type(*row) for row in rows)
        return run_log


def sanitize_xml_text(text: str) -> str:
    """Replace characters that XML forbids, such as the non-UTF-8 bytes of a directory name."""
    return _INVALID_XML_CHARACTERS.sub("\ufffd", text)


def _create_cells(sheet: Any, values: Iterable[Any]) -> list[Any]:
    cells = []
    for value in values:
        if isinstance(value, str):
            value = WriteOnlyCell(sheet, sanitize_xml_text(str(value)))
            value.data_type = "s"  # Prevents a name that starts with "=" from being a formula.
        cells.append(value)
    return cells
