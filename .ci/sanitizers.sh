#!/usr/bin/env bash
# Runs the C++ self-test under TSan, then it, the C loader's fuzzer and the native Python tests under ASan and
# UBSan. PYTHON names an interpreter that has the package, pybind11 and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/build_selftest.sh
python=$(command -v "${PYTHON:-python3}")
python=$("$python" -c 'import sys; print(sys.executable)')

build_selftest tsan -DBIGRU_SANITIZE=thread -DCMAKE_CXX_FLAGS_RELEASE=-O1
# Older TSan runtimes cannot cope with the address randomisation of newer kernels.
fixed_addresses=(setarch "$(uname -m)" -R)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()
TSAN_OPTIONS=halt_on_error=1 "${fixed_addresses[@]}" build/tsan/bigru_selftest

build_selftest asan -DBIGRU_SANITIZE=address,undefined -DCMAKE_CXX_FLAGS_RELEASE=-O1 \
  -DBIGRU_PYTHON=ON -DBIGRU_C_LIBRARY=ON -DPython_EXECUTABLE="$python"
"${fixed_addresses[@]}" build/asan/bigru_selftest
PYTHONPATH=tests "${fixed_addresses[@]}" "$python" -m c.fuzz build/asan/bigru_fuzz_driver 0 1500

# The tests import the instrumented extension in place of the installed one. Those left out start
# processes of their own, which would not.
preload="$(${CXX:-c++} -print-file-name=libasan.so) $(${CXX:-c++} -print-file-name=libstdc++.so)"
ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 "${fixed_addresses[@]}" env LD_PRELOAD="$preload" "$python" - <<'PYTHON'
import glob, importlib.util, sys
import pytest

spec = importlib.util.spec_from_file_location("bigru_rt._native", glob.glob("build/asan/_native*.so")[0])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
skipped = "not own_process and not missing_extension"
sys.exit(pytest.main(["-q", "--capture=sys", "tests/native", "-k", skipped]))
PYTHON
