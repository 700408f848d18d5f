import io
import sys
from types import SimpleNamespace

import pytest
import torch
from cli.small_models import BOS, EOS, Small, characters

from bigru_rt._cli import main


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The paths of saved models, and the PyTorch module that they came from."""
    folder, module = tmp_path_factory.mktemp("models"), Small()
    compiled = {
        "writer": (module.language_model(bos_id=BOS, eos_id=EOS), characters()),
        "bare": (module.language_model(), None),  # no tokenizer, BOS or EOS
        "embedder": (module.forward_pass("vector"), characters()),
        "tagger": (module.forward_pass("outputs"), None),
        "sensor": (module.forward_pass("features", (torch.ones(1, 5, 6), torch.ones(1))), None),
    }
    for name, (model, tokenizer) in compiled.items():
        model.save(folder / f"{name}.bigru", tokenizer)
    return SimpleNamespace(module=module, **{name: folder / f"{name}.bigru" for name in compiled})


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        stream = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        monkeypatch.setattr(
            sys, "stdin", SimpleNamespace(buffer=stream, fileno=stream.fileno, isatty=stream.isatty)
        )
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, lines=out.splitlines(), err=err)

    return run
