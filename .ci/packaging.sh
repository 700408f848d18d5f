#!/usr/bin/env bash
# Builds an sdist and from it a wheel, installs that, and uses it away from the checkout.
# PYTHON names an interpreter that has `build` and the package's dependencies.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m build --outdir "$scratch" -C cmake.define.BIGRU_CUDA=OFF . >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
"$python" -m venv --without-pip "$scratch/venv"
installed=$scratch/venv/bin/python
"$python" -m pip --python "$installed" install --quiet --no-deps "$scratch"/*.whl
# A plain path lends the dependencies without the editable install's import hook.
site='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$site" >"$("$installed" -c "$site")/dependencies.pth"

cd "$scratch"
[ "$(venv/bin/bigru-rt generate cat)" = "K AE1 T" ]
"$installed" -W error::UserWarning - <<'PYTHON'
import importlib.util, sys
import bigru_rt, torch

assert bigru_rt.__file__.startswith(sys.prefix), bigru_rt.__file__
assert importlib.util.find_spec("bigru_rt.kernels").origin.startswith(sys.prefix)
gru, frames = torch.nn.GRU(5, 7, batch_first=True), torch.randn(2, 9, 5)
bigru_rt.compile_forward(gru, example=(frames,), strict=True).save("gru.bigru")
torch.testing.assert_close(bigru_rt.load("gru.bigru", strict=True)(frames), gru(frames))
print("the wheel works outside the checkout")
PYTHON
