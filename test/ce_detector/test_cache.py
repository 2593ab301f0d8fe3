from dataclasses import replace

import numpy as np

from builders import make_detections
from ce_core.images import read_image
from ce_core.protocols import Labels
from ce_detector.candidates import Candidates
from ce_detector.detector import FrameFeatures
from ce_detector.patching.cache import MAX_LABELLED_BYTES, FrameCache
from ce_detector.patching.location_index import Location, LocationIndex, compute_ground_location
from ce_sim.airport import generate_airport
from ce_sim.faults import add_haze
from flights import make_viewpoint


def test_repeated_scene_keeps_its_location_and_other_scenes_get_new_ones(airports):
    location_index = LocationIndex()
    images = [read_image(path) for path in sorted(airports.glob("*.jpg"))]
    locations = [location_index.locate_image(image) for image in images]
    assert len({location.location_id for location in locations}) > 0.9 * len(images)
    assert [location_index.locate_image(add_haze(image, 0.5)) for image in images] == locations


def test_overlapping_frames_share_a_location():
    ground, location_index = generate_airport(5, 3000).image, LocationIndex()
    location_ids = [
        location_index.locate_image(ground[1200:1800, x : x + 600]).location_id
        for x in range(0, 2400, 40)
    ]
    assert location_ids == sorted(location_ids)
    assert 2 <= len(set(location_ids)) <= 4


def create_filled_cache(side, frame_count, background_count=0):
    cache = FrameCache()
    labels = Labels("v", 0, make_detections(([0, 0, 4, 4], "jet", 1)), np.zeros((0, 3, 3)))
    candidates = Candidates(np.zeros((1, 4)), np.zeros((1, 8)))
    frame_features = FrameFeatures(
        np.zeros((side, side, 3), np.uint8), side, side, candidates, ("", "")
    )
    for frame_id in range(frame_count):
        cache.add_frame(frame_id, Location(min(frame_id, 900), frame_id), frame_features)
        cache.add_labels(replace(labels, frame_number=frame_id))
    cache.add_labels(replace(labels, frame_number=5000))
    for frame_id in range(frame_count, frame_count + background_count):
        cache.add_frame(frame_id, Location(frame_id, frame_id), frame_features)
        cache.add_labels(replace(labels, frame_number=frame_id, objects=make_detections()))
    return cache


def test_cache_is_bounded_and_keeps_one_frame_per_cell():
    cache = create_filled_cache(8, 1000)
    assert [example.location_id for example in cache.get_examples()] == [*range(773, 900), 999]
    assert [example.location_id for example in cache.get_examples(min_frame_id=899)] == [899, 999]
    examples = create_filled_cache(2000, 100).get_examples()
    size_bytes = sum(example.frame_features.size_bytes for example in examples)
    assert 0.8 < size_bytes / MAX_LABELLED_BYTES <= 1


def test_background_frames_do_not_evict_frames_with_objects():
    counts = [
        len(example.labels.objects)
        for example in create_filled_cache(8, 100, background_count=1000).get_examples()
    ]
    assert counts == [1] * 100 + [0] * 32


def test_ground_location_is_independent_of_heading():
    east, west = (compute_ground_location(make_viewpoint(100, 100, yaw=yaw)) for yaw in (0, 180))
    near, far = (compute_ground_location(make_viewpoint(x, 100)) for x in (130, 400))
    assert east == west
    assert (near.location_id, far.location_id == east.location_id) == (east.location_id, False)
    assert near.cell_id != east.cell_id
