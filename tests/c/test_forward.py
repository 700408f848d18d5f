import numpy as np
import pytest
import torch
from api import models
from api.models import EXAMPLE, SOURCES
from c import samples
from c.library import Failure, Model, ffi, lib
from c.samples import compile_forward
from contract import operations

from bigru_rt._backends.interface import Batch
from bigru_rt._backends.native import NativeEngine, supported_instruction_sets
from bigru_rt._files import model_file
from bigru_rt._plan.optimise import optimise


def test_outputs_have_names_and_no_batch_axis(both):
    tagger = models.lively(models.Tagger, True)
    model, forward = both(compile_forward(tagger, EXAMPLE))
    assert (model.info.kind, ffi.string(model.info.input_names[0])) == (lib.BIGRU_FORWARD, b"tokens")
    assert (model.info.inputs.dtype, model.info.inputs.rank, model.info.inputs.shape[0]) == (2, 1, -1)
    sources = SOURCES * 30
    for source, found in zip(sources[-5:], model.forward([(source,) for source in sources])[-5:]):
        wanted = forward([source])
        assert np.array_equal(found["output['tags']"], wanted["tags"][0])
        assert np.array_equal(found["output['last']"], wanted["last"][:, 0])
        models.close(found["output['mean']"], tagger(torch.tensor([source]))["mean"][0])


def test_several_inputs_and_integer_outputs(both):
    gru = models.lively(torch.nn.GRU, 3, 4)

    def run(frames, mask, gain):
        states = gru(frames.transpose(0, 1))[0].transpose(0, 1) * mask[..., None] * gain[:, None, None]
        return states, states.argmax(-1), states.sum((1, 2))

    example = torch.randn(2, 6, 3), torch.rand(2, 6) < 0.7, torch.rand(2)
    model, forward = both(compile_forward(run, *example))
    frames, mask, gain = (x.numpy() for x in example)
    for found, wanted in zip(
        model.forward([(frames[1], mask[1], gain[1])])[0].values(), forward(frames, mask, gain)
    ):
        assert found.dtype == wanted.dtype and np.array_equal(found, wanted[1])
    for row, message in [
        ((frames[0], mask[0, :4], gain[0]), "row 0 of mask must be as long as the input before it, 6, not 4"),
        ((frames[0, :, :2], mask[0], gain[0]), r"must have shape \[length, 3\], not \[6, 2\]"),
        ((frames, mask[0], gain[0]), "without a batch axis, but has rank 3"),
        ((frames[0, :0], mask[0], gain[0]), "row 0 of frames is empty"),
        ((frames[0] * np.nan, mask[0], gain[0]), "holds NaN"),
        ((frames[0], mask[0] + 1, gain[0]), "only 0 and 1"),
        ((frames[0], mask[0], 1), "gain must be BIGRU_FLOAT32"),
    ]:
        with pytest.raises(Failure, match=f"INVALID_ARGUMENT.*{message}"):
            model.forward([row])


def test_a_model_that_draws_random_numbers_follows_the_seed(both):
    model, forward = both(compile_forward(lambda x: x + torch.randn_like(x), x := torch.zeros(3, 5)))
    for seed in (0, 2**63 - 1):
        found = [row["output"] for row in model.forward([(row,) for row in x.numpy()], seed=seed)]
        assert np.array_equal(found, forward(x, seed=seed))


def test_a_screened_ranking(both):
    layer = models.lively(torch.nn.Linear, 64, 20_000)
    model, forward = both(compile_forward(lambda x: layer(x).topk(5), x := torch.randn(2, 64)))
    for found, wanted in zip(model.forward([(x[1].numpy(),)])[0].values(), forward(x.numpy()), strict=True):
        assert np.array_equal(found, wanted[1])


@pytest.mark.parametrize("instruction_set", supported_instruction_sets())
def test_every_operation_has_the_same_bits(tmp_path, monkeypatch, instruction_set):
    monkeypatch.setenv("BIGRU_RT_ISA", instruction_set)
    model_file.save(path := tmp_path / "operations.bigru", samples.every_operation())
    rng, sizes = np.random.default_rng(0), operations.SIZES["ragged"]
    rows = [[rng.normal(size=shape).astype(np.float32) for shape in ((n, m), (n, 4))] for n, m in sizes]
    batch = Batch(np.array(sizes), [np.concatenate([row[k].ravel() for row in rows]) for k in (0, 1)])
    wanted, _ = NativeEngine(optimise(model_file.load(path).plan), 1).forward(batch)
    for row, found in enumerate(Model(path, instruction_set=instruction_set).forward(rows)):
        for (name, value), column in zip(found.items(), wanted, strict=True):
            assert value.shape == column[row].shape and value.tobytes() == column[row].tobytes(), name
