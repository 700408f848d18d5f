#!/usr/bin/env bash
# Builds an sdist and from it a wheel, installs that beside transformers, and uses it away from the checkout.
# PYTHON names an interpreter that has `build`, pytest and the package's dependencies.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
python=${PYTHON:-$PWD/.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

build() {
  "$python" -m build --outdir "$scratch" "$@" >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
}
build --sdist .
mkdir "$scratch/source" && tar -xzf "$scratch"/*.tar.gz -C "$scratch/source" --strip-components=1
CCACHE_BASEDIR=$scratch/source build --wheel -C build-dir=build/wheel -C cmake.define.BIGRU_CUDA=OFF "$scratch/source"
"$python" -m venv --without-pip "$scratch/venv"
installed=$scratch/venv/bin/python
# A plain path lends the dependencies without the editable install's import hook.
site='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$site" >"$("$installed" -c "$site")/dependencies.pth"
"$python" -m pip --python "$installed" install --quiet --ignore-installed --no-deps "$scratch"/*.whl
# Named together, so that pip must find versions that suit both.
"$python" -m pip --python "$installed" install --quiet "$scratch"/*.whl transformers

cd "$scratch"
[ "$(venv/bin/bigru-rt generate cat)" = "K AE1 T" ]
include=$(venv/bin/bigru-rt info --json | "$installed" -c 'import json; print(json.load(open(0))["c_include_dir"])')
PYTHON=$installed "$root/.ci/c_library.sh" "$(dirname "$include")"
"$installed" -W error::UserWarning - <<'PYTHON'
import importlib.util, sys
import bigru_rt, torch, transformers

assert bigru_rt.__file__.startswith(sys.prefix), bigru_rt.__file__
assert importlib.util.find_spec("bigru_rt.kernels").origin.startswith(sys.prefix)
gru, frames = torch.nn.GRU(5, 7, batch_first=True), torch.randn(2, 9, 5)
bigru_rt.compile_forward(gru, example=(frames,), strict=True).save("gru.bigru")
torch.testing.assert_close(bigru_rt.load("gru.bigru", strict=True)(frames), gru(frames))
print("the wheel works outside the checkout")
PYTHON

# The main test run has the newest tokenizers. These have transformers' choice, and the oldest supported.
"$installed" -m pytest -q -rs -p no:cacheprovider "$root/tests/text"
"$python" -m pip --python "$installed" install --quiet --no-deps tokenizers==0.20.0
"$installed" -m pytest -q -p no:cacheprovider "$root"/tests/text/test_{formats,tokenizer}.py
