import importlib
from pathlib import Path

import pytest


@pytest.fixture
def import_example(monkeypatch):
    def imported(path):
        file = Path(__file__).parents[2] / "examples" / path
        monkeypatch.syspath_prepend(file.parent)
        return importlib.import_module(file.stem)

    return imported
