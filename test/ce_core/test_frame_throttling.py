from hypothesis import given
from hypothesis import strategies as st

from ce_core.frame_throttling import FrameThrottle


def get_processed_frames(frame_seconds, rate, speed=1, is_busy=True, duty_cycle=1.0):
    """Return the indices of the frames that a view processes, excluding the first ten."""
    throttle = FrameThrottle()
    for _ in range(5):
        throttle.record_duration(frame_seconds)
    frames = range(400)
    processed = {
        index
        for index in frames
        if throttle.should_process(
            10**18 + round(index * 1e9 / rate),
            index / rate / speed,
            is_busy=is_busy,
            duty_cycle=duty_cycle,
        )
    }
    return processed - set(range(10))


def test_view_without_overload_processes_every_frame():
    assert len(get_processed_frames(0.032, 30)) == 390


def test_lockstep_sender_has_no_frames_dropped():
    assert len(get_processed_frames(0.5, 30, is_busy=False)) == 390


@given(st.floats(0.04, 0.5), st.floats(1, 3), st.sampled_from([1, 2]))
def test_slow_view_processes_a_subset_of_a_faster_views_frames(frame_seconds, slowdown, speed):
    fast, slow = (
        get_processed_frames(frame_seconds, 30, speed),
        get_processed_frames(frame_seconds * slowdown, 30, speed),
    )
    assert slow <= fast
    max_frame_count = 390 / 30 / speed / frame_seconds
    assert max_frame_count / 2 - 1 <= len(fast) <= max_frame_count + 1


@given(st.floats(0.02, 0.5))
def test_duty_cycle_is_respected_with_a_subset_of_the_unlimited_frames(frame_seconds):
    limited = get_processed_frames(frame_seconds, 30, duty_cycle=0.5)
    assert limited <= get_processed_frames(frame_seconds, 30)
    assert 0 < (len(limited) - 1) * frame_seconds <= 0.5 * 390 / 30
