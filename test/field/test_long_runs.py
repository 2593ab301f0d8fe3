"""The ground station's memory use is bounded. benchmarks/soak.py measures real nodes."""

import gc
import sys
import types

from builders import make_observation
from ce_core.config.settings import FusionSettings, ViewFusionSettings
from ce_fusion.service import AgreementUpdate, FusionService
from ce_policy import run_log
from ce_policy.action_space import BUNDLED_POLICY, load_dqn
from ce_policy.policy import Policy


def measure_reachable_bytes(root):
    total_bytes, visited_ids, stack = 0, set(), [root]
    while stack:
        value = stack.pop()
        is_shared = isinstance(value, type | types.ModuleType | types.FunctionType)
        if id(value) not in visited_ids and not is_shared:
            visited_ids.add(id(value))
            total_bytes += sys.getsizeof(value)
            stack += gc.get_referents(value)
    return total_bytes


def test_fusion_and_policy_memory_does_not_grow_with_the_scene_count(tmp_path, monkeypatch):
    monkeypatch.setattr(run_log, "MAX_ROWS", 50)
    policy = Policy(load_dqn(BUNDLED_POLICY, 0))
    view_settings = dict.fromkeys("abcd", ViewFusionSettings())
    fusion = FusionService(view_settings, FusionSettings(), "default", tmp_path)
    sizes = []
    for scene in range(1, 1201):
        now, box = scene / 5, [scene % 300, 10, scene % 300 + 50, 60]
        outputs = []
        for view in view_settings:
            objects = [(box, "jet", 0.9)] * (view != "d")
            observation = make_observation(
                view, *objects, stamp_ns=round(now * 1e9), frame_number=scene
            )
            outputs += fusion.add_observation(observation, now)
        for output in outputs + fusion.process_timeouts(now):
            if isinstance(output, AgreementUpdate):
                policy.process_scene(output.agreement_counts, now)
        if scene % 400 == 0:
            sizes.append((measure_reachable_bytes(fusion), measure_reachable_bytes(policy)))
    assert policy.round_number == 150
    assert all(last < 1.02 * first for first, last in zip(sizes[0], sizes[-1], strict=True))
