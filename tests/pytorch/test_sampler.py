import numpy as np
import torch
from contract.plans import settings

from bigru_rt._backends import pytorch
from bigru_rt._backends.interface import Request
from bigru_rt._backends.pytorch.sampler import uniforms


def test_philox_gives_the_known_answers_of_random123():
    records = settings(2, seed=[0, 2**64 - 1], stream=[0, 2**64 - 1], position=[0, -1])
    assert (uniforms(records) * 2**53).tolist() == [0x6627E8D5E169C58D >> 11, 0x408F276D41C83B0E >> 11]


def test_frequencies_pass_chi_square():
    logits, rows = torch.linspace(-2, 2, 20), 20_000
    request = Request(settings(temperature=0.7), streams_count_up=True)
    counts = np.bincount(pytorch.sample(logits.expand(rows, -1), request)[0], minlength=20)
    expected = (logits.double() / 0.7).softmax(0).numpy() * rows
    assert ((counts - expected) ** 2 / expected).sum() < 19 + 5 * 38**0.5
