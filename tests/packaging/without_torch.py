"""What must work in the small install. A script, since that has no pytest. It hides any torch.

Its argument is a file from `examples/c/save_denoiser.py`.
"""

import asyncio
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import TestCase, mock

import numpy as np

sys.modules["torch"] = None

import bigru_rt  # noqa: E402
from bigru_rt._cli import main  # noqa: E402
from bigru_rt.models import pronouncer  # noqa: E402

check, CAT = TestCase(), "K AE1 T"
warnings.simplefilter("error")

with mock.patch(
    "os.path.exists", lambda path, exists=os.path.exists: path == "/dev/nvidiactl" or exists(path)
):
    runtime, streamer = pronouncer(device="auto"), bigru_rt.load(sys.argv[1], device="auto")
assert runtime.device == streamer.device == "cpu" and "native" in runtime.explain()
assert runtime.generate("cat", num_beams=3).text == [CAT]
assert "".join(piece for (piece,) in runtime.stream_text("cat")) == CAT

with tempfile.TemporaryDirectory() as folder:
    model, state = Path(folder, "model"), Path(folder, "state")
    runtime.save(model)
    runtime.prefill("cat").save(state)
    assert bigru_rt.load(model).restore(state).generate().text == [CAT]

    frames = np.random.default_rng(0).random((20, 16), np.float32)
    whole, stream = streamer.open().feed(frames), streamer.open()
    first = stream.feed(frames[:7])
    stream.save(state)
    assert main(["convert", sys.argv[1], str(model)]) == 0
    streamer = bigru_rt.load(model)
    rest, again = streamer.feed([streamer.restore(state), streamer.open()], [frames[7:], frames])
    assert np.array_equal(np.concatenate([first, rest]), whole) and np.array_equal(again, whole)

with bigru_rt.Batcher(runtime) as batcher:
    assert batcher.submit("cat").result().text == asyncio.run(batcher.generate("cat")).text == [CAT]

for needs_torch in (
    lambda: bigru_rt.compile(print, print, example=()),
    lambda: bigru_rt.accelerate(print, example=()),
    lambda: bigru_rt.compile_forward(print, example=()),
    lambda: bigru_rt.compile_stream(print, example=()),
    lambda: bigru_rt.optimize(print),
    lambda: pronouncer(backend="torch"),
    lambda: __import__("bigru_rt.compat"),
):
    with check.assertRaisesRegex(ImportError, "needs PyTorch.*pip install torch"):
        needs_torch()
with check.assertWarnsRegex(bigru_rt.FallbackWarning, "needs PyTorch"):
    assert pronouncer(device="cuda").device == "cpu"
assert main(["info", "--json"]) == 0
