#!/usr/bin/env bash
# Installs the small distribution in a fresh environment, measures that, and serves saved models from it.
# PYTHON names an interpreter that has the full package, to compile a model with.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
python=${PYTHON:-$PWD/.venv/bin/python}
most_megabytes=150
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m venv --without-pip "$scratch/venv"
installed=$scratch/venv/bin/python
"$python" -m pip --python "$installed" install --quiet ./skinny -C build-dir="$root/build/skinny"
"$python" -m pip --python "$installed" check
megabytes=$(du --summarize --block-size=MB "$scratch/venv" | grep -o '^[0-9]*')
echo "the small install takes $megabytes MB"
((megabytes < most_megabytes))

cd "$scratch"
"$installed" -c 'import importlib.util as u; assert not u.find_spec("torch") and not u.find_spec("triton")'
[ "$(venv/bin/bigru-rt generate cat)" = "K AE1 T" ]
venv/bin/bigru-rt info --json | grep '"c_library": ".*libbigru.so"' >/dev/null # -q would close the pipe early
"$python" "$root/examples/c/save_denoiser.py" denoiser.bigru
"$installed" -W error "$root/tests/packaging/without_torch.py" denoiser.bigru
