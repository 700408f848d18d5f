# Sourced by sanitizers.sh and emulate.sh.
# build_selftest NAME [CMAKE_OPTION...] builds build/NAME/bigru_selftest.
build_selftest() {
  local folder=build/$1 launcher
  shift
  launcher=$(command -v ccache || true)
  cmake -S . -B "$folder" --log-level=WARNING -DBIGRU_SELFTEST=ON -DBIGRU_PYTHON=OFF -DBIGRU_CUDA=OFF \
    -DBIGRU_C_LIBRARY=OFF -DCMAKE_CXX_COMPILER_LAUNCHER="$launcher" -DCMAKE_UNITY_BUILD=ON "$@"
  cmake --build "$folder" --parallel "$(nproc)"
}
