"""The small distribution, as far as it can be tested without building it. `.ci/skinny.sh` builds it."""

import json
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import bigru_rt

HERE = Path(__file__).parent


def test_it_is_the_full_distribution_without_torch_and_triton():
    full, skinny = (
        tomllib.loads((HERE.parents[1] / folder / "pyproject.toml").read_text()) for folder in (".", "skinny")
    )
    assert skinny["build-system"] == full["build-system"]
    for key in ("version", "requires-python", "scripts"):
        assert skinny["project"][key] == full["project"][key]
    assert skinny["project"]["version"] == bigru_rt.__version__
    light = [each for each in full["project"]["dependencies"] if not each.startswith(("torch", "triton"))]
    assert skinny["project"]["dependencies"] == light


def test_saved_models_are_served_without_torch(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["save_denoiser.py", path := str(tmp_path / "denoiser.bigru")])
    runpy.run_path(HERE.parents[1] / "examples" / "c" / "save_denoiser.py", run_name="__main__")
    done = subprocess.run([sys.executable, HERE / "without_torch.py", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["torch"] is None
