import dataclasses

import numpy as np
import pytest
import torch


def assert_same(got, wanted):
    """In types, nests, shapes and dtypes too."""
    assert type(got) is type(wanted)
    if dataclasses.is_dataclass(wanted):
        assert_same(vars(got), vars(wanted))
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, (tuple, list)):
        for a, b in zip(got, wanted, strict=True):
            assert_same(a, b)
    elif isinstance(wanted, (torch.Tensor, np.ndarray)):
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    elif isinstance(wanted, float):
        assert got == pytest.approx(wanted, rel=1e-4, abs=1e-4)
    else:
        assert got == wanted


def pytorch_products(job, *names):
    """How many calls PyTorch makes of these operations; by default of any with a matrix product."""
    seen = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "__name__", ""))
            return function(*args, **kwargs or {})

    with Counting():
        job()
    return sum(name.startswith(names or ("gru", "lstm", "linear", "bmm", "matmul", "conv")) for name in seen)
