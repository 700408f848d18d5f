import pytest

from bigru_rt._optimize.race import Race


@pytest.fixture
def without_the_clock(monkeypatch):
    """The native form wins every race, so that a test does not depend on timing."""
    monkeypatch.setattr(Race, "_trust", lambda self, size, gain: self.won.update(range(64)))
