"""The fused sampler's memory on the device, and how a request gets into it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interface import Cause, Fault, Finish, Request
from ..pytorch.rules import has_penalties
from ..pytorch.sampler import entries_by_row, seen_counts
from ..pytorch.tensors import download, isolated, upload
from .arguments import RECORD, Array, Matrix
from .device import Gpu

_LOGITS_A_LAUNCH = 1 << 24  # bounds the scratch memory of `sample`


class Needs(NamedTuple):
    """What a request asks of the sampler's memory. A captured graph serves requests with the same needs."""

    bias: bool = False
    counts: bool = False
    logprobs: bool = False
    eos: int = 0
    stops: int = 0
    stop_length: int = 0


def has_bias(request: Request) -> bool:
    return request.dense_bias is not None or (request.bias is not None and len(request.bias.data) > 0)


def send(target: Tensor, array: np.ndarray) -> None:
    """CUDA stages pageable memory before it returns, so the array may be dropped at once."""
    target.copy_(torch.from_numpy(array), non_blocking=True)


def right_aligned(lines: Sequence[Sequence[int]], shape: Sequence[int]) -> np.ndarray:
    table = np.full(tuple(shape), -1, np.int64)
    for row, line in zip(table, lines):
        if kept := min(len(line), len(row)):
            row[-kept:] = line[-kept:]
    return table


class SamplerState:
    """Every row starts as finished. The tensors never move, so a graph can hold their addresses."""

    def __init__(self, gpu: Gpu, rows: int, vocab: int, needs: Needs) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=gpu.device)

        self._gpu, self._rows, self._vocab, self._needs = gpu, rows, vocab, needs
        self._records = zeros(torch.int64, rows, RECORD.itemsize // 8)
        self._scratch = torch.empty((rows, vocab), dtype=torch.float32, device=gpu.device)
        self._bias = zeros(torch.float32, rows * vocab) if needs.bias else None
        self._counts = zeros(torch.int32, rows * vocab, 2) if needs.counts else None
        self._eos = zeros(torch.int64, 1, needs.eos)
        self._stops = zeros(torch.int64, needs.stops, needs.stop_length)
        self._recent = zeros(torch.int64, rows, needs.stop_length)
        large = (self._scratch, self._bias, self._counts)
        self.memory_bytes = sum(x.nbytes for x in large if x is not None)

        offsets = {name: field[1] for name, field in (RECORD.fields or {}).items()}
        self.tokens, self.finish = (self._records[:, offsets[name] // 8] for name in ("token", "finish"))
        self.faults = self._records.view(torch.float32).narrow(1, offsets["fault"] // 4, 2).T
        self.finish.fill_(int(Finish.LENGTH))

    def load(self, request: Request, tokens: np.ndarray) -> None:
        """Starts as many rows as the request has records."""
        settings, seen, bias = request.settings, request.seen, request.bias
        rows, device = len(settings), self._gpu.device
        records = np.zeros(self._rows, RECORD)
        records["settings"][:rows], records["token"][:rows] = settings, tokens
        records["finish"][rows:] = Finish.LENGTH
        send(self._records, records.view(np.int64).reshape(self._rows, -1))
        if self._counts is not None:
            self._counts.zero_()
            if seen is not None and len(seen.data):
                places, *counts = seen_counts(seen, rows, self._vocab)
                both = np.stack(counts, 1).astype(np.int32)
                self._counts.index_copy_(0, upload(self._checked(places), device), upload(both, device))
        if self._bias is not None:
            self._bias.zero_()
            if request.dense_bias is not None:
                self._bias.view(-1, self._vocab)[:rows] = upload(request.dense_bias, device)
            if bias is not None and len(bias.data):
                owners, entries = entries_by_row(bias, rows)
                places = self._checked(owners * self._vocab + entries["token"])
                self._bias.index_copy_(0, upload(places, device), upload(entries["bias"], device).float())

    def _checked(self, places: np.ndarray) -> np.ndarray:
        """An index out of range would be a device-side assert, which ends the process's use of the GPU."""
        if len(places) and not 0 <= places.min() <= places.max() < self._rows * self._vocab:
            raise ValueError(f"a token id is outside the vocabulary of {self._vocab}")
        return places

    def load_endings(self, eos: list[int], stops: Sequence[Sequence[int]], recent: list[list[int]]) -> None:
        for target, lines in ((self._eos, [eos]), (self._stops, stops), (self._recent, recent)):
            if target.numel():
                send(target, right_aligned(lines, target.shape))

    def draw(self, logits: Tensor) -> None:
        """Draws for each running row, without waiting for the device."""
        assert logits.shape == (self._rows, self._vocab)
        needs = self._needs
        self._gpu.launch(
            "sampler",
            Matrix(logits),
            Array(self._records, torch.int64),
            Array(self._scratch),
            Matrix(None if self._bias is None else self._bias.view(self._rows, -1)),
            Array(self._counts, torch.int32),
            *(Array(x, torch.int64) for x in (self._eos, self._stops, self._recent)),
            *(self._rows, self._vocab, needs.eos, needs.stops, needs.stop_length, needs.logprobs),
        )

    def read(self) -> np.ndarray:
        """RECORD [rows]."""
        return download(self._records).view(RECORD)[:, 0]


def fused_sample(gpu: Gpu, logits: Tensor, request: Request) -> tuple[np.ndarray, np.ndarray, list[Fault]]:
    """`pytorch.sample`, by the kernel."""
    rows, vocab = logits.shape
    needs = Needs(bias=has_bias(request), counts=request.seen is not None and has_penalties(request.settings))
    records, most = np.zeros(rows, RECORD), max(_LOGITS_A_LAUNCH // vocab, 1)
    with isolated(gpu.device):
        for begin in range(0, rows, most):
            part, chosen = slice(begin, begin + most), np.arange(begin, min(begin + most, rows))
            state = SamplerState(gpu, len(chosen), vocab, needs)
            state.load(request.select(chosen), np.zeros_like(chosen))
            state.draw(logits[part].detach().to(gpu.device, torch.float32))
            records[part] = state.read()
    refused = np.flatnonzero(records["finish"] == Finish.FAULT.value).tolist()
    faults = [Fault(row, Cause(records["cause"][row])) for row in refused]
    return records["token"].copy(), records["kept"].copy(), faults
