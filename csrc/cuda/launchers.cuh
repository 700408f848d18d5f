// Checks a kernel's arguments and chooses its grid. `start(kernel, blocks, threads, arguments...)` launches
// it: on a stream in the extension, and on the CPU in the tests. `start.together` launches blocks that wait
// for each other, with so many bytes of shared memory each.
#pragma once

#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#include "recurrent.cuh"
#include "resident/kernel.cuh"
#include "sampler.cuh"

namespace bigru::cuda {

constexpr int kTile = 4;
constexpr Index kMostTiles = 65535, kMostBlocks = 0x7FFFFFFF, kMostColumns = 1 << 30;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline unsigned blocks_for(Index count, Index each, Index most = kMostBlocks) {
  require(count > 0 && (count + each - 1) / each <= most, "a kernel's grid is empty or too large");
  return static_cast<unsigned>((count + each - 1) / each);
}

// Calls `with` on a value of the weights' type.
template <class With>
void by_type(const Weights& weights, With with) {
  require(weights.columns >= 0 && weights.columns <= kMostColumns, "the weights are too wide");
  if (weights.type == kFloat32) return with(float{});
  if (weights.type == kFloat16) return with(Float16{});
  require(weights.type == kBfloat16, "unknown weight type");
  with(Bfloat16{});
}

template <class Start>
void launch(const LinearArguments& a, Start& start) {
  const dim3 blocks(blocks_for(a.outputs, kProductWarps), blocks_for(a.lines, kTile, kMostTiles));
  by_type(a.weights, [&](auto weight) {
    using W = decltype(weight);
    start(a.lines == 1 ? linear_kernel<W, 1> : linear_kernel<W, kTile>, blocks, kProductWarps * kWarp, a);
  });
}

template <class Cell, class Start>
void launch(const RecurrentArguments& a, Start& start) {
  const bool is_one_step = a.length == 1 && a.directions == 1;
  require(a.directions == 1 || a.directions == 2, "a recurrent layer runs in one or two directions");
  require(a.weights.columns == a.width || (is_one_step && Cell::kParts == 2),
          "a recurrent layer's weights do not fit its state");
  require(a.state.column_stride == 1 || Cell::kParts * a.directions * a.width == 1,
          "a recurrent layer's state must have contiguous lines");
  require(!a.x.data || (is_one_step && a.input_weights.type == a.weights.type &&
                        a.input_weights.columns <= kMostColumns),
          "a recurrent layer's input product fuses only into one step, with weights of one type");
  const dim3 blocks(blocks_for(a.width, kProductWarps), blocks_for(a.lines, kTile, kMostTiles),
                    static_cast<unsigned>(a.directions));
  by_type(a.weights, [&](auto weight) {
    using W = decltype(weight);
    const auto kernel = a.lines == 1 ? recurrent_kernel<Cell, W, 1> : recurrent_kernel<Cell, W, kTile>;
    for (Index step = 0; step < a.length; ++step) start(kernel, blocks, kProductWarps * kWarp, a, step);
  });
}

template <class Start>
void launch(const GatesArguments& a, Start& start) {
  const dim3 blocks(blocks_for(a.lines * a.width, kGatesThreads));
  start(a.is_lstm ? gates_kernel<Lstm> : gates_kernel<Gru>, blocks, kGatesThreads, a);
}

inline void check(const SamplerArguments& a) {
  require(a.vocab > 0 && a.vocab <= Index{1} << kIdBits, "the sampler takes 1 to 2**24 logits a row");
  require(a.stop_count == 0 || a.stop_length > 0, "a stop sequence is empty");
}

template <class Start>
void launch(const DrawArguments& a, Start& start) {
  check(a.sampler);
  start(sampler_kernel, dim3(blocks_for(a.sampler.rows, 1)), kSamplerThreads, a);
}

template <class Start>
void launch(const ResidentArguments& a, Start& start) {
  if (a.steps) check(a.sampler);
  require(a.steps <= kWindow, "the records hold too few tokens for so many steps");
  require(a.rows <= kThreads, "the resident kernel takes at most 512 rows");
  const std::size_t bytes = sizeof(Shared) + a.ends[2] * sizeof(Instruction) + a.stage_size * sizeof(float);
  start.together(resident_kernel, blocks_for(a.blocks, 1), kThreads, static_cast<int>(bytes), a);
}

template <class Arguments>
Arguments unpack(std::string_view bytes) {
  Arguments arguments;
  require(bytes.size() == sizeof arguments, "bigru_rt's CUDA extension is out of date: build it again");
  std::memcpy(&arguments, bytes.data(), sizeof arguments);
  return arguments;
}

template <class Start>
void launch(std::string_view kernel, std::string_view arguments, Start start) {
  if (kernel == "linear") return launch(unpack<LinearArguments>(arguments), start);
  if (kernel == "gru") return launch<Gru>(unpack<RecurrentArguments>(arguments), start);
  if (kernel == "lstm") return launch<Lstm>(unpack<RecurrentArguments>(arguments), start);
  if (kernel == "gates") return launch(unpack<GatesArguments>(arguments), start);
  if (kernel == "sampler") return launch(unpack<DrawArguments>(arguments), start);
  if (kernel == "resident") return launch(unpack<ResidentArguments>(arguments), start);
  throw std::invalid_argument("there is no kernel " + std::string(kernel));
}

}  // namespace bigru::cuda
