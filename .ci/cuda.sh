#!/usr/bin/env bash
# Compiles the CUDA extension for every architecture, with warnings as errors, and imports it.
# It needs no GPU. PYTHON names an interpreter that has pybind11. Without nvcc on the path, NVIDIA's PyPI
# packages supply one.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo "$PWD/.venv/bin/python" || command -v python3)}
build=${BUILD_DIR:-$PWD/build/cuda}

if [ -z "${CUDACXX:-}" ] && ! command -v nvcc >/dev/null; then
  toolkit=$build/toolkit/nvidia/cu13
  if [ ! -x "$toolkit/bin/nvcc" ]; then
    "$python" -m pip install --quiet --target "$build/toolkit" \
      nvidia-cuda-{nvcc,crt,runtime,cccl}=='13.0.*' nvidia-nvvm=='13.0.*'
  fi
  ln -sfn lib "$toolkit/lib64" # where nvcc looks for the libraries
  export CUDACXX=$toolkit/bin/nvcc
fi

env -u CUDAARCHS cmake -S . -B "$build/cmake" -DBIGRU_CUDA=ON -DBIGRU_WERROR=ON -DPython_EXECUTABLE="$python"
cmake --build "$build/cmake" --target _cuda --parallel 2
PYTHONPATH=$build/cmake/csrc/cuda "$python" -c 'import _cuda; print("built", _cuda.__file__)'
