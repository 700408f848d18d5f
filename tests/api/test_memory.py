"""A loaded model holds its weights once, and still saves them exactly."""

import pickle
import re
import tracemalloc

import numpy as np
import torch
from torch import nn

import bigru_rt


class Reader(nn.Module):
    """Most of its weights absorb a batch norm."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv1d(96, 256, 9), nn.BatchNorm1d(256), nn.ReLU(), nn.Conv1d(256, 256, 1), nn.BatchNorm1d(256)
        )
        self.lstm = nn.LSTM(256, 32, batch_first=True, bidirectional=True)
        for norm in self.convolutions[1::3]:
            nn.init.uniform_(norm.weight, -3, 3)
        self.convolutions[0].weight.data[3] = 0
        self.convolutions[0].weight.data[:, 5] = 0

    def forward(self, signal):
        return self.lstm(self.convolutions(signal).transpose(1, 2))[0]


def load_and_weigh(path):
    """The model, and the bytes of the arrays that it keeps."""
    tracemalloc.start()
    try:
        loaded = bigru_rt.load(path, device="cpu")
        arrays = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
    return loaded, sum(trace.size for trace in arrays.traces)


def packed_bytes(runtime):
    return float(re.search(r"([\d.]+) MB packed", runtime.explain())[1]) * 1e6


def test_a_loaded_model_frees_the_arrays_of_its_file_and_can_write_them_again(tmp_path):
    torch.manual_seed(0)
    model, signal = Reader().eval(), torch.randn(1, 96, 20)
    first, second = tmp_path / "first.bigru", tmp_path / "second.bigru"
    compiled = bigru_rt.compile_forward(model, example=(signal,), device="cpu", strict=True)
    compiled.save(first)
    loaded, array_bytes = load_and_weigh(first)
    assert array_bytes < 0.3 * sum(x.nbytes for x in model.parameters())
    loaded.save(second)
    assert second.read_bytes() == first.read_bytes()
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(each(signal), compiled(signal))


def test_a_layer_that_reads_the_prompt_and_takes_the_steps_is_packed_once():
    torch.manual_seed(0)
    embed, gru, out = nn.Embedding(9, 4), nn.GRU(4, 400), nn.Linear(400, 9)

    def step(token, state):
        output, state = gru(embed(token)[None], state)
        return out(output[0]), state

    runtime = bigru_rt.compile(
        lambda prompt: gru(embed(prompt.T))[1],
        step,
        example=(torch.tensor([[1, 2, 3]]),),
        bos_id=1,
        device="cpu",
    )
    assert 1 <= packed_bytes(runtime) / gru.weight_hh_l0.nbytes < 1.1


def test_a_decoder_holds_no_table_that_outgrows_its_weights(tmp_path):
    embed, cell, out = layers = nn.ModuleList(
        [nn.Embedding(3000, 64), nn.GRUCell(64, 128), nn.Linear(128, 3000)]
    )

    def step(token, state):
        state = cell(embed(token), state)
        return out(state), state

    runtime = bigru_rt.compile(lambda: torch.zeros(1, 128), step, example=(), bos_id=1, device="cpu")
    runtime.save(tmp_path / "model.bigru")
    loaded, array_bytes = load_and_weigh(tmp_path / "model.bigru")
    assert array_bytes + packed_bytes(loaded) < 1.5 * sum(x.nbytes for x in layers.parameters())
