import warnings

import pytest
from api import models

import bigru_rt


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", bigru_rt.FallbackWarning)
        yield


@pytest.fixture(params=["auto", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def translator(backend):
    return models.shared(models.Translator, backend)


@pytest.fixture
def language(backend):
    return models.shared(models.Language, backend)
