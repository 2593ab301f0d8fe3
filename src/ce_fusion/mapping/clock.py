"""A common time base for views whose clocks differ, jump, or rewind because a bag has looped."""

from dataclasses import dataclass

_MIN_OFFSET_SECONDS = 5.0
"""A smaller offset is indistinguishable from latency, and does not affect stationary objects."""
# A view that sends nothing for this long is no longer waited for.
_VIEW_TIMEOUT_SECONDS = 3.0
# A loop is recognised by a stamp within this tolerance of the view's first stamp.
_LOOP_TOLERANCE_SECONDS = 2.0


@dataclass
class _ViewClock:
    first_stamp: float
    last_stamp: float
    last_receive_time: float
    offset: float


class FleetClock[T]:
    """All times are in seconds. `now` is the receiver's monotonic time."""

    def __init__(self) -> None:
        self._views: dict[str, _ViewClock] = {}
        self._pending_items: list[tuple[str, float, float, T]] = []
        self.time = self._last_receive_time = 0.0
        """The latest time of any view."""

    @property
    def clock_offsets(self) -> dict[str, float]:
        """The estimated offset of each view's stamps, if any. Positive means ahead of the fleet."""
        return {name: view.offset for name, view in self._views.items() if view.offset}

    def add_item(
        self, view_name: str, stamp_seconds: float, now: float, item: T
    ) -> tuple[bool, list[tuple[float, T]]]:
        """Return whether the bag has looped, and the items that are ready, with their fleet times.

        A single drone's reboot must not clear the fleet's map. So the items of a view whose stamps
        restart are buffered until the other views restart too, time out, or continue without it.
        """
        view, ready_items = self._views.get(view_name), []
        restarted_views = {pending_item[0] for pending_item in self._pending_items}
        if view_name in restarted_views or (
            view
            and stamp_seconds < min(view.last_stamp, view.first_stamp + _LOOP_TOLERANCE_SECONDS)
        ):
            self._pending_items.append((view_name, stamp_seconds, now, item))
            restarted_views.add(view_name)
        else:
            ready_items.append(self._synchronise_item(view_name, stamp_seconds, now, item))
        if not restarted_views:
            return False, ready_items
        has_looped = all(
            now - clock.last_receive_time > _VIEW_TIMEOUT_SECONDS
            for name, clock in self._views.items()
            if name not in restarted_views
        )
        if has_looped or now - self._pending_items[0][2] > 2 * _VIEW_TIMEOUT_SECONDS:
            if has_looped:
                self._views = {}
            ready_items += [
                self._synchronise_item(*pending_item) for pending_item in self._pending_items
            ]
            self._pending_items = []
        return has_looped, ready_items

    def _synchronise_item(
        self, view_name: str, stamp_seconds: float, now: float, item: T
    ) -> tuple[float, T]:
        if not self._views:
            self.time, self._last_receive_time = stamp_seconds, now
        expected_time = self.time + now - self._last_receive_time
        view = self._views.get(view_name)
        if view is None:
            offset = (
                stamp_seconds - expected_time
                if abs(stamp_seconds - expected_time) > _MIN_OFFSET_SECONDS
                else 0.0
            )
            view = self._views[view_name] = _ViewClock(stamp_seconds, stamp_seconds, now, offset)
        has_active_peers = any(
            other_view is not view and now - other_view.last_receive_time < _VIEW_TIMEOUT_SECONDS
            for other_view in self._views.values()
        )
        if stamp_seconds < view.last_stamp or (
            has_active_peers and stamp_seconds - view.offset > expected_time + _MIN_OFFSET_SECONDS
        ):
            # The view's clock has jumped.
            view.offset = stamp_seconds - expected_time
        view.last_stamp, view.last_receive_time = stamp_seconds, now
        if stamp_seconds - view.offset >= self.time:
            self.time, self._last_receive_time = stamp_seconds - view.offset, now
        return stamp_seconds - view.offset, item
