"""The aircraft types and their dimensions, in metres and degrees.

Length, span and fuselage width are the manufacturers' figures for the named variant. The other
values are approximate. A station is a distance aft of the nose; an offset is a lateral distance
from the centre line.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

WingTipType = Literal["plain", "winglet", "raked", "curved"]


@dataclass(frozen=True)
class Wing:
    span: float
    root_station: float
    """The station at which the leading edge meets the fuselage."""
    root_chord: float
    tip_chord: float
    """The chord where the tip device begins."""
    sweep_degrees: float
    """Sweep angle of the leading edge."""
    tip_type: WingTipType = "plain"
    is_high_wing: bool = False


@dataclass(frozen=True)
class Tail:
    span: float
    sweep_degrees: float
    fin_height: float
    """Height above the ground."""
    is_t_tail: bool = False


@dataclass(frozen=True)
class Engines:
    offsets: tuple[float, ...]
    """Lateral offset of each symmetric pair of engines."""
    diameter: float
    length: float
    mount: Literal["wing", "rear", "propeller"] = "wing"


@dataclass(frozen=True)
class Airframe:
    variant: str
    length: float
    fuselage_width: float
    nose_length: float
    """The station at which the fuselage reaches its full width."""
    nose_bluntness: float
    """1 is a pointed ogive and 2 is an ellipse."""
    wing: Wing
    tail: Tail
    engines: Engines


# fmt: off
NAMED_AIRFRAMES = {
    "A220": Airframe("A220-300", 38.7, 3.5, 6.2, 1.35,
        Wing(35.1, 13.6, 6.3, 1.3, 27.5, "winglet"), Tail(12.0, 34, 11.5),
        Engines((5.4,), 2.45, 3.9)),
    "A321": Airframe("A321-200 with sharklets", 44.51, 3.95, 5.0, 1.9,
        Wing(35.8, 16.6, 6.1, 1.5, 27.5, "winglet"), Tail(12.45, 33, 11.76),
        Engines((5.75,), 2.3, 4.4)),
    "A330": Airframe("A330-300", 63.67, 5.64, 8.0, 1.7,
        Wing(60.3, 22.6, 10.6, 2.4, 32, "winglet"), Tail(19.4, 34, 16.8),
        Engines((9.37,), 3.1, 6.6)),
    "A350": Airframe("A350-900", 66.8, 5.96, 9.5, 1.45,
        Wing(64.75, 22.0, 13.2, 2.9, 35, "curved"), Tail(18.8, 38, 17.05),
        Engines((10.5,), 3.9, 6.0)),
    "ARJ21": Airframe("ARJ21-700", 33.46, 3.3, 4.6, 1.6,
        Wing(27.29, 13.2, 5.4, 1.2, 28, "winglet"), Tail(10.5, 34, 8.44, is_t_tail=True),
        Engines((2.75,), 1.7, 4.0, "rear")),
    "Boeing737": Airframe("737-800 with winglets", 39.47, 3.76, 5.8, 1.2,
        Wing(35.79, 14.6, 6.0, 1.25, 28, "winglet"), Tail(14.35, 35, 12.55),
        Engines((4.83,), 2.1, 3.5)),
    "Boeing747": Airframe("747-400", 70.66, 6.5, 10.5, 1.55,
        Wing(64.44, 20.4, 14.6, 3.8, 41, "winglet"), Tail(22.17, 42, 19.4),
        Engines((11.7, 21.0), 2.8, 5.4)),
    "Boeing777": Airframe("777-300ER", 73.86, 6.2, 9.0, 1.55,
        Wing(64.8, 26.8, 13.4, 2.5, 34.5, "raked"), Tail(21.53, 39, 18.5),
        Engines((9.61,), 4.0, 6.4)),
    "Boeing787": Airframe("787-9", 62.81, 5.77, 9.0, 1.35,
        Wing(60.12, 21.4, 11.6, 2.3, 35.5, "raked"), Tail(19.81, 41, 17.0),
        Engines((9.9,), 3.5, 5.6)),
    "C919": Airframe("C919", 38.9, 3.96, 5.9, 1.55,
        Wing(35.8, 12.6, 6.7, 1.6, 28, "curved"), Tail(12.4, 33, 11.95),
        Engines((5.9,), 2.55, 4.7)),
}

GENERIC_AIRFRAMES = (
    Airframe("light business jet", 17.0, 1.8, 3.2, 1.2,
        Wing(17.0, 6.8, 3.0, 1.0, 12), Tail(6.4, 20, 5.2, is_t_tail=True),
        Engines((1.6,), 1.0, 2.5, "rear")),
    Airframe("midsize business jet", 21.0, 2.4, 3.8, 1.3,
        Wing(20.0, 7.6, 4.2, 1.1, 30, "winglet"), Tail(7.0, 33, 6.2, is_t_tail=True),
        Engines((2.0,), 1.3, 3.2, "rear")),
    Airframe("long-range business jet", 30.0, 2.6, 5.0, 1.15,
        Wing(29.5, 10.6, 6.2, 1.3, 36, "winglet"), Tail(10.5, 36, 7.8, is_t_tail=True),
        Engines((2.3,), 1.7, 4.6, "rear")),
    Airframe("utility turboprop", 14.2, 1.6, 2.8, 1.3,
        Wing(17.6, 4.4, 2.4, 1.1, 3), Tail(5.6, 17, 4.4, is_t_tail=True),
        Engines((2.6,), 0.9, 3.4, "propeller")),
    Airframe("regional turboprop", 27.2, 2.8, 3.8, 1.5,
        Wing(27.0, 11.0, 2.7, 1.5, 3, is_high_wing=True), Tail(7.4, 8, 7.6, is_t_tail=True),
        Engines((4.05,), 1.1, 4.4, "propeller")),
    Airframe("turboprop transport", 30.0, 4.3, 4.0, 2.0,
        Wing(40.4, 10.6, 4.9, 2.6, 2, is_high_wing=True), Tail(16.0, 12, 11.7),
        Engines((5.0, 10.2), 1.2, 5.0, "propeller")),
    Airframe("jet transport", 48.0, 5.2, 6.5, 1.8,
        Wing(50.5, 14.5, 9.4, 3.0, 28, is_high_wing=True), Tail(17.5, 31, 15.0, is_t_tail=True),
        Engines((6.8, 11.4), 2.1, 5.4)),
    Airframe("rear-engined regional jet", 36.2, 2.7, 4.8, 1.2,
        Wing(24.5, 16.0, 5.0, 1.2, 29, "winglet"), Tail(8.5, 33, 7.5, is_t_tail=True),
        Engines((2.3,), 1.5, 3.8, "rear")),
    Airframe("wing-engined regional jet", 32.5, 3.0, 4.8, 1.35,
        Wing(26.5, 11.8, 5.1, 1.3, 27, "winglet"), Tail(10.2, 34, 9.9),
        Engines((4.2,), 1.7, 3.2)),
)
"""The airframes of the class "other-airplane". They represent no specific aircraft model."""
# fmt: on

CLASSES = (*NAMED_AIRFRAMES, "other-airplane")


def sample_airframe(label: int, rng: np.random.Generator) -> Airframe:
    """Return the airframe of class `label`, or a random generic one for "other-airplane"."""
    return (
        NAMED_AIRFRAMES.get(CLASSES[label])
        or GENERIC_AIRFRAMES[rng.integers(len(GENERIC_AIRFRAMES))]
    )
