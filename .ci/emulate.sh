#!/usr/bin/env bash
# Runs the C++ self-test on processors that this machine is not: x86-64 before AVX2, and two Arm cores.
# Needs cmake, and Debian's qemu-user and g++-aarch64-linux-gnu.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/build_selftest.sh

for tool in qemu-x86_64 qemu-aarch64 aarch64-linux-gnu-g++; do
  command -v $tool >/dev/null || { echo "$tool is missing: install qemu-user and g++-aarch64-linux-gnu" >&2; exit 1; }
done

build_selftest x86_64 -DBIGRU_WERROR=ON -DCMAKE_UNITY_BUILD=OFF # the same objects as the package has
qemu-x86_64 -cpu core2duo build/x86_64/bigru_selftest sse2

build_selftest aarch64 -DBIGRU_WERROR=ON -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a53 build/aarch64/bigru_selftest neon
qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 build/aarch64/bigru_selftest neon_dot
