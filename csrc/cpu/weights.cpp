#include "cpu/weights.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <vector>

namespace bigru {
namespace {

std::uint32_t bits(float x) { return std::bit_cast<std::uint32_t>(x); }

// On the bits, which compilers vectorise and which order the magnitudes, NaN last.
float largest_magnitude(const float* values, Index n) {
  std::int32_t peak = 0;
  for (Index i = 0; i < n; ++i)
    peak = std::max(peak, static_cast<std::int32_t>(bits(values[i]) & 0x7fffffff));
  return std::bit_cast<float>(peak);
}

// Writes one output's weights as words. Returns an int8 scale.
float encode(const float* row, const Matrix& m, int int8_offset, std::uint32_t* words) {
  std::fill_n(words, m.groups, 0);
  if (m.format == Format::Float32) {
    std::transform(row, row + m.depth, words, bits);
  } else if (m.format != Format::Int8) {
    for (Index k = 0; k < m.depth; ++k) words[k / 2] |= bits(round_to_bfloat16(row[k])) >> (k % 2 ? 16 : 0);
  } else {
    static_assert(std::endian::native == std::endian::little);
    const float scale = quantize_weights(row, m.depth, reinterpret_cast<std::int8_t*>(words));
    for (Index g = 0; g < m.groups; ++g) words[g] ^= 0x01010101u * int8_offset;
    return scale;
  }
  return 1;
}

#if defined(__x86_64__)
// The least time of a few products that fit the first-level cache.
std::chrono::nanoseconds time_of_product(const Kernels& kernels, Format format) {
  constexpr Index kDepth = 128, kRows = 24, kTrials = 40;
  const Index width = 6 * kernels.lanes;
  const std::vector<float> ones(width * kDepth, 1.0f);
  const Packed packed(kernels, {width, kDepth}, format, ones.data());
  Storage<float> out(width);
  Storage<char> scratch(scratch_bytes(kDepth));
  const std::vector<ProductRow> rows(kRows, {ones.data(), nullptr, ones.data(), out.data()});
  auto least = std::chrono::nanoseconds::max();
  for (Index trial = 0; trial < kTrials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    kernels.linear(packed.matrix(), Function::Copy, {rows.data(), kRows, 0, 2, false, scratch.data()});
    least = std::min<std::chrono::nanoseconds>(least, std::chrono::steady_clock::now() - start);
  }
  return least;
}
#endif

}  // namespace

float round_to_bfloat16(float x) {
  if (std::isnan(x)) return NAN;
  const float rounded = std::bit_cast<float>((bits(x) + 0x7fff + (bits(x) >> 16 & 1)) & 0xffff0000);
  return std::isinf(rounded) ? std::bit_cast<float>(bits(x) & 0xffff0000) : rounded;
}

float quantize_weights(const float* values, Index n, std::int8_t* bytes) {
  constexpr float kRounder = 12582912.0f;  // adding it leaves no room for a fraction
  const float peak = largest_magnitude(values, n), inverse = peak > 1e-30f ? 127 / peak : 0;
  for (Index i = 0; i < n; ++i)
    bytes[i] = static_cast<std::int8_t>((values[i] * inverse + kRounder) - kRounder);
  return peak / 127;
}

bool all_finite(const float* values, Index n) { return std::isfinite(largest_magnitude(values, n)); }

Format fastest_bfloat16_dot(const Kernels& kernels) {
  if (!kernels.has_bfloat16_pairs) return Format::Bfloat16Dot;
#if defined(__x86_64__)
  // Some cores run the instruction more slowly than two multiply-adds. Both ways give the same bits.
  if (time_of_product(kernels, Format::Bfloat16Dot) < time_of_product(kernels, Format::Bfloat16Pairs))
    return Format::Bfloat16Dot;
#endif
  return Format::Bfloat16Pairs;
}

Packed::Packed(const Kernels& kernels, Shape shape, Format format, bool finite)
    : kernels_(kernels), gates_(shape.gates) {
  Matrix& m = matrix_;
  m.finite = finite;
  m.format = format == Format::Int8 && (!finite || shape.depth > kMaxInt8Depth) ? Format::Float32 : format;
  m.width = shape.width;
  m.depth = shape.depth;
  m.groups = ceil_div(m.depth, m.format == Format::Float32 ? 1 : m.format == Format::Int8 ? 4 : 2);
  const Index vectors = gates_ * ceil_div(m.width, kernels.lanes);
  m.panels = ceil_div(vectors, 3);
  m.padding = 3 * m.panels - vectors;
  if (m.format != Format::Int8) return;
  m.groups = round_up(m.groups, kernels.int8_groups);
  scales_.reserve(m.panels * 3 * kernels.lanes);
  m.scales = scales_.data();
}

Packed::Packed(const Kernels& kernels, Shape shape, Format format, const float* weight)
    : Packed(kernels, shape, format, all_finite(weight, shape.gates * shape.width * shape.depth)) {
  fill(nullptr, [&](Index row) { return weight + row * shape.depth; });
}

Index Packed::source_row(Index vector, Index lane) const {
  const Index output = vector / gates_ * kernels_.lanes + lane;
  return output < matrix_.width ? vector % gates_ * matrix_.width + output : -1;
}

Index Packed::first_word(Index vector) const {
  return (vector / 3 * matrix_.groups * 3 + vector % 3) * kernels_.lanes;
}

void Packed::fill(std::uint32_t* words, const std::function<const float*(Index)>& row) {
  if (!words) {
    own_words_.reserve(word_count(), 0, kWorthHugePages);
    words = own_words_.data();
  }
  Matrix& m = matrix_;
  m.words = words;
  // A vector's outputs are encoded side by side, then transposed, so that both passes run in order.
  const Index lanes = kernels_.lanes, pitch = m.groups + 16;
  std::vector<std::uint32_t> encoded(lanes * pitch);
  for (Index vector = 0; vector < 3 * m.panels; ++vector) {
    for (Index lane = 0; lane < lanes; ++lane) {
      const Index source = source_row(vector, lane);
      std::uint32_t* own = &encoded[lane * pitch];
      if (source < 0) std::fill_n(own, m.groups, 0);
      const float scale = source < 0 ? 0 : encode(row(source), m, kernels_.int8_offset, own);
      if (m.scales) scales_[vector * lanes + lane] = scale;
    }
    std::uint32_t* to = words + first_word(vector);
    for (Index g = 0; g < m.groups; ++g)
      for (Index lane = 0; lane < lanes; ++lane) to[g * 3 * lanes + lane] = encoded[lane * pitch + g];
  }
}

Index Packed::unpack(float* weight) const {
  const Index lanes = kernels_.lanes, depth = matrix_.depth;
  for (Index vector = 0; vector < 3 * matrix_.panels; ++vector) {
    for (Index lane = 0; lane < lanes; ++lane) {
      const Index source = source_row(vector, lane);
      const std::uint32_t* from = matrix_.words + first_word(vector) + lane;
      for (Index k = 0; source >= 0 && k < depth; ++k)
        weight[source * depth + k] = std::bit_cast<float>(from[k * 3 * lanes]);
    }
  }
  return gates_ * matrix_.width * depth;
}

}  // namespace bigru
