"""Models of many fields compile strictly, and a loaded copy gives their results at any length."""

import numpy as np
import pytest
import torch
from capture.fields import behaviour, series, speech, text, vision  # noqa: F401
from capture.fields.common import MODELS
from capture.reference import assert_close, lively
from torch.utils._pytree import tree_leaves

import bigru_rt
from bigru_rt._capture.noise import KeyedNoise
from bigru_rt._plan.ops.noise import noise_keys

SEED = 7


def own_result(model, inputs):
    """With the draws that the runtime makes for its first row, and whether there were any."""
    key = noise_keys(np.array([SEED], np.uint64), np.zeros(1, np.uint64))[0]
    with KeyedNoise(torch.from_numpy(key)) as noise:
        return model(*(x.clone() for x in inputs)), noise.has_drawn


@pytest.mark.parametrize("kind", MODELS)
def test_a_loaded_model_gives_its_own_result(kind, tmp_path):
    torch.manual_seed(0)
    model = lively(kind(), gain=1.5)
    example = model.inputs(1 + model.takes_batches, model.lengths[0])
    bigru_rt.compile_forward(model, example=example, strict=True, device="cpu").save(tmp_path / "model.bigru")
    loaded, draws = bigru_rt.load(tmp_path / "model.bigru", device="cpu"), False
    for rows, length in [*((1, n) for n in model.lengths), (3, model.lengths[-1])]:
        if rows > 1 and (draws or not model.takes_batches):
            continue
        inputs = model.inputs(rows, length)
        with torch.no_grad():
            expected, draws = own_result(model, inputs)
        for got, wanted in zip(tree_leaves(loaded(*inputs, seed=SEED)), tree_leaves(expected), strict=True):
            assert got.dtype == wanted.dtype
            assert_close(got, wanted)
