"""Frame dropping under overload, coordinated so that all views process the same scenes."""

import math
import statistics
from collections import deque


class FrameThrottle:
    """Divides stamp time into slots. An overloaded view processes the first frame of each slot.

    If each view processed its newest frame, the views would choose different frames and fusion
    would never get two observations of one scene. Slot lengths are powers of two, so a slow view's
    frames are a subset of every faster view's frames.
    """

    def __init__(self) -> None:
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=9)
        self._processing_seconds: deque[float] = deque(maxlen=5)
        self._overruns: deque[bool] = deque(maxlen=64)

    def record_duration(self, seconds: float) -> None:
        """Record a frame's processing time. May run in another thread than `should_process`."""
        self._processing_seconds.append(seconds)

    def should_process(
        self, stamp_ns: int, now_seconds: float, *, is_busy: bool, duty_cycle: float = 1.0
    ) -> bool:
        """Return whether to process a frame. Call it for every frame, at arrival time
        `now_seconds`.

        `is_busy` is true while an earlier frame is still being processed. A sender that waits for
        each result never sees a busy view, so none of its frames is dropped. `duty_cycle` is the
        fraction of the time that an overloaded view may spend on frames.
        """
        self._overruns.append(is_busy)
        if self._arrivals and stamp_ns <= self._arrivals[-1][0]:
            self._arrivals.clear()
        self._arrivals.append((stamp_ns, now_seconds))
        if len(self._arrivals) != self._arrivals.maxlen or len(self._processing_seconds) < 3:
            return True
        (first_stamp_ns, first_time), previous_stamp_ns = self._arrivals[0], self._arrivals[-2][0]
        frame_seconds = statistics.median(self._processing_seconds.copy()) / duty_cycle
        elapsed_seconds = now_seconds - first_time
        if (
            frame_seconds * (len(self._arrivals) - 1) <= elapsed_seconds
            or not elapsed_seconds
            or not any(self._overruns)
        ):
            return True
        # Convert to stamp time, because a bag may play faster or slower than the wall clock.
        slot_ns = 2 ** math.ceil(
            math.log2(frame_seconds * (stamp_ns - first_stamp_ns) / elapsed_seconds)
        )
        return bool(stamp_ns // slot_ns != previous_stamp_ns // slot_ns)
