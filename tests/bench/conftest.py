import json
from pathlib import Path

import pytest
import torch

from bigru_rt.bench._command import main


@pytest.fixture
def factories():
    return str(Path(__file__).with_name("factories.py"))


@pytest.fixture
def bench(capfd, tmp_path, monkeypatch):
    """Runs the command as briefly as it can. Gives the status, the saved JSON, stdout and stderr."""
    monkeypatch.setattr("bigru_rt.bench._run._note_other_work", lambda case: None)
    threads = torch.get_num_threads()

    def run(*arguments, memory=False):
        saved = tmp_path / "report.json"
        saved.unlink(missing_ok=True)
        brief = ["--threads", "1", "--rounds", "1", "--seconds", "0", "--save", str(saved)]
        models = [each for each in arguments[:1] if not str(each).startswith("-")]
        try:
            status = main(
                [*map(str, [*models, *brief, *arguments[len(models) :]])] + ["--no-memory"] * (not memory)
            )
        except SystemExit as refusal:
            status = refusal.code
        return status, json.loads(saved.read_text()) if saved.exists() else None, *capfd.readouterr()

    yield run
    torch.set_num_threads(threads)
