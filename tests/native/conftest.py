import pytest

from bigru_rt._backends import native


@pytest.fixture(params=native.supported_instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("BIGRU_RT_ISA", request.param)
    return request.param
