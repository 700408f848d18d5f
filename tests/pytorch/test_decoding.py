import pytest
from pytorch.decoding_contract import DecodingContract

from bigru_rt._backends.pytorch import TorchEngine


class TestTorchEngine(DecodingContract):
    @pytest.fixture
    def make(self):
        return TorchEngine
