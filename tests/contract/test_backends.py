"""The contract, on the native and PyTorch backends. `tests/gpu` holds the CUDA backend to it too."""

import functools

import pytest
from contract.decoding import DecodingContract
from contract.operations import SIZES, check_operations
from contract.rules import RulesContract
from contract.sampling import SamplerContract

from bigru_rt._backends import native, pytorch


class Backend(DecodingContract, RulesContract, SamplerContract):
    @pytest.mark.parametrize("sizes", SIZES)
    def test_every_operation_matches_float64(self, make, sizes):
        check_operations(make, SIZES[sizes])


class TestNative(Backend):
    @pytest.fixture
    def make(self):
        return functools.partial(native.NativeEngine, threads=2)

    @pytest.fixture
    def sample(self):
        return lambda logits, request: native.sample(logits.numpy(), request, 2)


class TestPyTorch(Backend):
    @pytest.fixture
    def make(self):
        return pytorch.TorchEngine

    @pytest.fixture
    def sample(self):
        return pytorch.sample
