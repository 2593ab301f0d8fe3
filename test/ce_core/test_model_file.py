import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from ce_core.errors import InputError
from ce_core.formats.model_file import CLASS_WEIGHTS_KEY, Model
from ce_core.formats.patch_file import (
    CLASS_PATCH_TYPE,
    CLASS_ROW_KEY,
    CLASS_SUPPRESSION_KEY,
    COLOUR_MATRIX_KEY,
    KERNEL_KEY,
    SENSOR_PATCH_TYPE,
    STATISTICS_PATCH_TYPE,
    TAUGHT_PATCH_TYPE,
    Patch,
)
from samples import make_class_patch, make_model


def make_backbone_patch(model, patch_type=SENSOR_PATCH_TYPE, value=1.0):
    tensors = {"w": np.full((2, 2), value, np.float16), COLOUR_MATRIX_KEY: np.eye(3, 4)}
    return Patch(patch_type, model.base_id, model.base_backbone_id, tensors)


def make_taught_patch(model, name="glider"):
    return Patch(
        TAUGHT_PATCH_TYPE,
        model.base_id,
        model.base_backbone_id,
        {CLASS_WEIGHTS_KEY: np.ones((4, 5)), CLASS_SUPPRESSION_KEY: np.zeros(2)},
        name,
    )


@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                [CLASS_PATCH_TYPE, SENSOR_PATCH_TYPE, STATISTICS_PATCH_TYPE, TAUGHT_PATCH_TYPE]
            ),
            st.integers(0, 2),
        )
    )
)
def test_patches_are_ordered_by_level_regardless_of_application_order(steps):
    model = make_model()
    for patch_type, value in steps:
        if patch_type == CLASS_PATCH_TYPE:
            patch = make_class_patch(model, model.spec.classes[value % 2], value)
        else:
            patch = (
                make_taught_patch(model, str(value))
                if patch_type == TAUGHT_PATCH_TYPE
                else make_backbone_patch(model, patch_type, value)
            )
        model = model.with_patch(patch)
        assert patch in model.patches
    assert re.fullmatch(
        "(taught)*(sensor|statistics)?(class)*",
        "".join(patch.patch_type for patch in model.patches),
    )
    assert all(
        patch.backbone_id == model.backbone_id for patch in model.get_patches(CLASS_PATCH_TYPE)
    )
    assert model.without_patches([patch.id for patch in model.patches]).identity == model.base_id


def test_class_patch_depends_on_the_backbone_patch_it_was_trained_on(tmp_path):
    base = make_model()
    sensor_patched = base.with_patch(make_backbone_patch(base))
    class_patch = make_class_patch(sensor_patched)
    fully_patched = sensor_patched.with_patch(class_patch).with_patch(make_taught_patch(base))
    fully_patched.save(tmp_path / "m")
    loaded = Model.load(tmp_path / "m")
    assert (loaded.identity, loaded.classes[-1]) == (fully_patched.identity, "glider")
    assert (loaded.weights["w"] == 1).all() and np.array_equal(
        loaded.tensors["w"], base.tensors["w"]
    )
    assert [
        patch.patch_type
        for patch in fully_patched.without_patches([sensor_patched.patches[0].id]).patches
    ] == [TAUGHT_PATCH_TYPE]
    with pytest.raises(InputError, match="class patch requires the statistics or sensor patch"):
        base.with_patch(class_patch)


def test_image_correction_changes_backbone_id_but_not_graph_id():
    base = make_model()
    model = base.with_patch(
        Patch(
            STATISTICS_PATCH_TYPE, base.base_id, base.backbone_id, {COLOUR_MATRIX_KEY: np.eye(3, 4)}
        )
    )
    assert model.graph_id == base.graph_id and model.backbone_id != base.backbone_id


@pytest.mark.parametrize(
    ("patch_type", "tensors", "name", "cause"),
    [
        (SENSOR_PATCH_TYPE, {"w": np.ones((3, 2))}, "", "'w' does not fit"),
        (SENSOR_PATCH_TYPE, {"w": np.full((2, 2), np.nan)}, "", "not finite"),
        (SENSOR_PATCH_TYPE, {KERNEL_KEY: np.ones((99, 99))}, "", "does not fit"),
        (SENSOR_PATCH_TYPE, {CLASS_WEIGHTS_KEY: np.ones((3, 5))}, "", "does not fit"),
        (CLASS_PATCH_TYPE, {CLASS_ROW_KEY: np.ones(5)}, "ship", "incomplete class patch"),
        (TAUGHT_PATCH_TYPE, {}, "ship", "incomplete taught patch"),
        ("unknown", {}, "", "needs a newer"),
    ],
)
def test_incompatible_patch_is_rejected(patch_type, tensors, name, cause):
    base = make_model()
    with pytest.raises(InputError, match=cause):
        base.with_patch(
            Patch.decode(Patch(patch_type, base.base_id, base.backbone_id, tensors, name).encode())
        )


def test_patched_model_keeps_its_identity_and_weights_after_reloading(tmp_path):
    base = make_model()
    model = base.with_patch(make_class_patch(base)).with_patch(
        make_class_patch(base, "Boeing 747", 2)
    )
    model.save(tmp_path / "m")
    loaded = Model.load(tmp_path / "m")
    assert (loaded.identity, loaded.spec) == (model.identity, model.spec)
    assert loaded.identity.startswith(f"{base.identity}+")
    assert np.array_equal(loaded.class_weights, [base.class_weights[0], [1] * 5, [2] * 5])
    assert np.array_equal(loaded.tensors[CLASS_WEIGHTS_KEY], base.class_weights)


def test_patch_order_affects_the_identity():
    base = make_model()
    first, second = make_class_patch(base, value=1), make_class_patch(base, value=2)
    assert (
        base.with_patch(first).with_patch(second).identity
        != base.with_patch(second).with_patch(first).identity
    )
    assert base.with_patch(first).with_patch(second).class_weights[1, 0] == 2


def test_patch_applies_only_to_its_base_model(tmp_path):
    make_class_patch(make_model(0)).save(tmp_path / "p")
    assert make_model(0).with_patch(Patch.load(tmp_path / "p")).class_weights[1, 0] == 1
    with pytest.raises(InputError, match="fits model"):
        make_model(1).with_patch(Patch.load(tmp_path / "p"))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: data[:-9], "not a complete"),
        (lambda data: b"", "not a complete"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "corrupt"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 7'), "version 7"),
        (lambda data: data.replace(b"checksum", b"checksun"), "corrupt"),
    ],
)
def test_corrupt_file_is_rejected_with_its_name(tmp_path, corrupt, cause):
    path = tmp_path / "model.safetensors"
    make_model().save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"model.safetensors.*{cause}"):
        Model.load(path)


def test_third_party_files_and_patches_are_rejected_as_models(tmp_path):
    save_file({"w": np.zeros(1)}, tmp_path / "foreign", {"about": json.dumps({})})
    make_class_patch(make_model()).save(tmp_path / "patch")
    with pytest.raises(InputError, match="did not write"):
        Model.load(tmp_path / "foreign")
    with pytest.raises(InputError, match="is a patch"):
        Model.load(tmp_path / "patch")
