#!/usr/bin/env bash
# Builds the C examples against an installed library, through its CMake package and pkg-config, and runs them.
# The argument is the library's prefix. Without one, it builds the library with CMake alone and installs it.
# PYTHON names an interpreter that has the package.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
python=${PYTHON:-$PWD/.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

prefix=${1:-$scratch/prefix}
if (($# == 0)); then
  cmake -S . -B build/c --log-level=WARNING -DBIGRU_WERROR=ON -DCMAKE_INSTALL_LIBDIR=lib
  cmake --build build/c --parallel "$(nproc)" >/dev/null
  cmake --install build/c --prefix "$prefix" >/dev/null
fi

export CFLAGS="-std=c99 -pedantic -Wall -Wextra -Werror"
cmake -S examples/c -B "$scratch/examples" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build "$scratch/examples" >/dev/null
flags=$(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs bigru)
for source in examples/c/pronounce.c bench/frame_latency.c; do
  cc $CFLAGS "$source" $flags -Wl,-rpath,"$prefix/lib" -o "$scratch/$(basename "$source" .c)"
done

for program in "$scratch/pronounce" "$scratch/examples/pronounce"; do
  [ "$("$program" bigru_rt/models/pronouncer.bigru cat)" = "K AE1 T" ]
done
cd "$scratch"
"$python" "$root/examples/c/save_denoiser.py" denoiser.bigru
"$python" - <<'PYTHON'
import subprocess
import bigru_rt, numpy

frames = numpy.random.default_rng(0).random((50, 16), numpy.float32)
from_c = subprocess.check_output(["examples/live_stream", "denoiser.bigru"], input=frames.tobytes())
assert from_c == bigru_rt.load("denoiser.bigru").open().feed(frames).tobytes()
PYTHON
bytes=$(stat --dereference --format=%s "$prefix/lib/libbigru.so")
echo "the C examples run against a library of $bytes bytes"
((bytes < 3000000))
