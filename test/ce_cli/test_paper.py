import json

from ce_cli.commands import paper
from ce_experiments.paper import curves, scenes


def test_default_preset_makes_the_views_consistent_and_every_variant_is_scored(
    detector, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(scenes, "_TEST_SCENE_COUNT", 4)
    monkeypatch.setattr(curves, "ITERATION_COUNT", 5)
    monkeypatch.setattr(paper, "_PRINTED_ITERATIONS", (0, 5))
    paper.run_paper(tmp_path, 0)
    output = capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())
    initial, *_, fifth = results["iterations"]["our default"][:6]
    assert initial["consistency"] < 0.8 and fifth["consistency"] > 0.92
    assert fifth["true_map50"] > initial["true_map50"]
    map50_by_variant = {name: scores["map50"] for name, scores in results["tables"].items()}
    assert len(map50_by_variant) == 9 and all(name in output for name in map50_by_variant)
    assert max(map50_by_variant, key=map50_by_variant.get) == "our default"
    assert (
        len(
            {
                map50_by_variant[name]
                for name in ("original", "no RL", "weight and bias", "head pruning")
            }
        )
        == 4
    )
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
