"""Times the mapper alone, on the observations in a recording.

Usage: python benchmarks/mapping.py out/sim/recording
"""

import sys
import time
from pathlib import Path

import numpy as np
from cloud_edge import msg

from ce_core.config.settings import ViewFusionSettings
from ce_fusion.mapping.mapper import Mapper
from ce_ros.messages import unpack_observation
from ce_sources.bags.reader import Bag


def main(bag_path: Path) -> None:
    bag = Bag(bag_path)
    records = bag.read_messages([topic for topic in bag.topics if topic.endswith("/observation")])
    observations = [
        unpack_observation(bag.decode_message(topic, data, msg.Observation))
        for topic, _, data in records
    ]
    mapper, durations = (
        Mapper({observation.view: ViewFusionSettings() for observation in observations}),
        [],
    )
    for observation in observations:
        start_time = time.perf_counter()
        mapper.add_observation(observation, observation.stamp_ns / 1e9)
        durations.append(time.perf_counter() - start_time)
    median, p99 = 1000 * np.percentile(durations, [50, 99])
    print(f"{len(observations)} frames: mean {1000 * np.mean(durations):.1f} ms", end="")
    print(f", median {median:.1f} ms, 99th percentile {p99:.1f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
