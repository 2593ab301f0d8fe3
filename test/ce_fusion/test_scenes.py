from hypothesis import given
from hypothesis import strategies as st

from builders import make_observation
from ce_fusion.static_cameras.scenes import SceneMatcher


def replay_events(matcher, *events):
    """Events are (view, stamp in s, arrival in s). Each closed scene becomes (stamp, views)."""
    closed_scenes = []
    for view, stamp, now in events:
        closed_scenes += matcher.expire_scenes(now) + matcher.add_observation(
            make_observation(view, stamp_ns=round(stamp * 1e9)), now
        )
    return [
        (scene[0].stamp_ns / 1e9, "".join(sorted(o.view for o in scene))) for scene in closed_scenes
    ]


def test_close_stamps_form_one_scene_immediately():
    matcher = SceneMatcher("ab", 0.05, 1)
    assert replay_events(matcher, ("a", 1, 0), ("a", 1.1, 0), ("b", 1.02, 0)) == [(1, "ab")]


def test_silent_view_becomes_inactive_after_three_timeouts():
    matcher = SceneMatcher("ab", 0.05, 1)
    assert replay_events(matcher, ("a", 0, 0), ("a", 2, 2), ("a", 4, 4)) == [(0, "a"), (2, "a")]
    assert replay_events(matcher, ("a", 6, 6)) == [(4, "a"), (6, "a")]
    assert matcher.get_inactive_views() == ["b"]
    assert replay_events(matcher, ("b", 6, 6.1), ("a", 7, 7), ("b", 7, 7)) == [(7, "ab")]
    assert (matcher.get_inactive_views(), matcher.late_counts["b"]) == ([], 1)


def test_dropped_frame_does_not_delay_later_scenes():
    matcher = SceneMatcher("ab", 0.05, 9)
    assert replay_events(matcher, ("a", 1, 0), ("a", 2, 0), ("b", 2, 0)) == [(1, "a"), (2, "ab")]


@given(st.permutations("aaaaaabbbbbb"))
def test_second_loop_repeats_the_first_for_any_interleaving(order):
    stamps = {view: [1, 2, 3, 1, 2, 3] for view in "ab"}
    events = [(view, stamps[view].pop(0), 0) for view in order]
    assert (
        replay_events(SceneMatcher("ab", 0.05, 1), *events) == [(1, "ab"), (2, "ab"), (3, "ab")] * 2
    )


def test_clock_skew_is_reported():
    matcher = SceneMatcher("abc", 0.05, 1)
    replay_events(matcher, ("a", 100, 0), ("b", 100, 0), ("c", 160, 0))
    assert matcher.get_clock_skews(1) == {"c": 60}


def test_dropped_frame_at_30_hz_does_not_shift_the_matching():
    matcher, scenes = SceneMatcher("ab", 0.05, 1), []
    for frame in range(30):
        for view in "a" if frame == 5 else "ba":
            scenes += matcher.add_observation(
                make_observation(view, stamp_ns=frame * 10**9 // 30), frame / 30
            )
    assert len(scenes) == 30
    assert all(len({observation.stamp_ns for observation in scene}) == 1 for scene in scenes)


def test_late_observation_opens_no_new_scene():
    matcher = SceneMatcher("ab", 0.05, 1)
    assert replay_events(matcher, ("a", 1, 0), ("b", 1.001, 2), ("a", 9, 9)) == [(1, "a")]
    assert matcher.late_counts["b"] == 1


def test_view_that_never_matches_others_is_reported():
    matcher = SceneMatcher("abc", 0.05, 1)
    offsets = {"a": 0, "b": 0, "c": 0.3}
    replay_events(
        matcher, *((v, n + offset, n + offset) for n in range(20) for v, offset in offsets.items())
    )
    assert matcher.get_unmatched_views() == ["c"]
