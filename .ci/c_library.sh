#!/usr/bin/env bash
# Builds the C examples against an installed library, through its CMake package and pkg-config, and runs them.
# The argument is the library's prefix. Without one, it builds the library with CMake alone and installs it.
set -euo pipefail
cd "$(dirname "$0")/.."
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
cc $CFLAGS examples/c/pronounce.c $flags -Wl,-rpath,"$prefix/lib" -o "$scratch/pronounce"

for program in "$scratch/pronounce" "$scratch/examples/pronounce"; do
  [ "$("$program" bigru_rt/models/pronouncer.bigru cat)" = "K AE1 T" ]
done
echo "the C examples run against a library of $(stat --dereference --format=%s "$prefix/lib/libbigru.so") bytes"
