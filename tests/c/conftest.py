import pytest
from api import models
from c.library import Model

import bigru_rt


@pytest.fixture(scope="session")
def translator_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "translator.bigru"
    models.shared(models.Translator)[1].save(path)
    return path


@pytest.fixture
def translator(translator_file):
    return Model(translator_file)


@pytest.fixture
def both(tmp_path):
    """Saves a compiled model, and loads it in C and in Python."""

    def load(compiled, **options):
        compiled.save(path := tmp_path / "model.bigru")
        return Model(path, **options), bigru_rt.load(path, device="cpu", strict=True, **options)

    return load
