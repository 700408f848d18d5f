"""The layout of model and state files, and how a state knows its model."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import bigru_rt
from bigru_rt._files import container


def test_the_layout_is_that_of_safetensors():
    tensors = {
        "bytes": np.arange(3, dtype=np.uint8),
        "scalar": np.array(2.5, np.float32),
        "empty": np.zeros((0, 4), np.int64),
        "strided": np.arange(6.0).reshape(2, 3).T,
    }
    data = container.pack("model", {}, tensors)
    for read in (safetensors.numpy.load(data), container.unpack("model", data, "file").tensors):
        np.testing.assert_equal(read, tensors)
        assert all(read[name].shape == tensor.shape for name, tensor in tensors.items())


class Language(nn.Module):
    def __init__(self, vocabulary=20):
        super().__init__()
        self.embed, self.cell, self.out = (
            nn.Embedding(vocabulary, 8),
            nn.GRUCell(8, 8),
            nn.Linear(8, vocabulary),
        )

    def step(self, token, hidden):
        hidden = self.cell(self.embed(token), hidden)
        return self.out(hidden), hidden

    def compiled(self):
        return bigru_rt.compile(lambda: torch.zeros(1, 8), self.step, example=(), bos_id=1, device="cpu")


@pytest.mark.parametrize("pair", [("cell.weight_ih", "cell.weight_hh"), ("embed.weight", "out.weight")])
def test_a_state_is_refused_by_the_same_weights_in_other_places(pair, tmp_path):
    model = Language()
    model.compiled().prefill().save(tmp_path / "state")
    model.compiled().save(tmp_path / "model")
    for same in (model.compiled(), bigru_rt.load(tmp_path / "model", device="cpu", precision="int8")):
        assert len(same.restore(tmp_path / "state")) == 1
    first, second = map(model.get_parameter, pair)
    first.data, second.data = second.data, first.data
    with pytest.raises(ValueError, match="of other weights"):
        model.compiled().restore(tmp_path / "state")


def test_little_memory_is_enough_to_save_and_an_error_to_load(tmp_path):
    Language(500_000).compiled().save(tmp_path / "model")
    code = """
import os, psutil, pickle, pytest, resource, sys, bigru_rt
path = sys.argv[1]
runtime = bigru_rt.load(path, device="cpu", threads=1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + os.path.getsize(path) // 2,) * 2)
runtime.save(path + ".again")
assert os.path.getsize(path + ".again") == os.path.getsize(path)
for call in (lambda: pickle.dumps(runtime), lambda: bigru_rt.load(path, device="cpu", threads=1)):
    with pytest.raises(MemoryError):
        call()
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "model"], check=True, timeout=120)
