#include "cpu/weights.h"

#include <algorithm>
#include <bit>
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

// Writes one output's weights as words, the earlier weight in the lower bits. Returns an int8 scale.
float encode(const float* row, const Matrix& m, int int8_offset, std::uint32_t* words) {
  std::fill_n(words, m.groups, 0);
  if (m.format == Format::Float32) {
    std::transform(row, row + m.depth, words, bits);
  } else if (m.format == Format::Bfloat16) {
    for (Index k = 0; k < m.depth; ++k) words[k / 2] |= bits(round_to_bfloat16(row[k])) >> (k % 2 ? 0 : 16);
  } else {
    static_assert(std::endian::native == std::endian::little);
    const float scale = quantize_weights(row, m.depth, reinterpret_cast<std::int8_t*>(words));
    for (Index g = 0; g < m.groups; ++g) words[g] ^= 0x01010101u * int8_offset;
    return scale;
  }
  return 1;
}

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

Packed::Packed(const Kernels& kernels, const float* weight, Index width, Index depth, Kind kind,
               Format format) {
  Matrix& m = matrix_;
  const Index lanes = kernels.lanes, panel = 3 * lanes, rows = kind == Kind::Gates ? 3 * width : width;
  m.finite = std::isfinite(largest_magnitude(weight, rows * depth));
  m.format = format == Format::Int8 && (!m.finite || depth > kMaxInt8Depth) ? Format::Float32 : format;
  m.width = width;
  m.depth = depth;
  m.groups = ceil_div(depth, m.format == Format::Float32 ? 1 : m.format == Format::Bfloat16 ? 2 : 4);
  if (m.format == Format::Int8) m.groups = round_up(m.groups, kernels.int8_groups);
  m.panels = ceil_div(rows, panel);
  // On small pages, a matrix that nearly fills a core's cache falls unevenly on its sets.
  words_.reserve(m.panels * m.groups * panel, 0, kHugePage / 4);
  scales_.reserve(m.panels * panel);
  m.words = words_.data();
  m.scales = scales_.data();

  // A vector's outputs are encoded side by side, then transposed, so that both passes run in order.
  const Index pitch = m.groups + 16;
  std::vector<std::uint32_t> encoded(lanes * pitch);
  for (Index vector = 0; vector < 3 * m.panels; ++vector) {
    for (Index lane = 0; lane < lanes; ++lane) {
      const Index output = (kind == Kind::Gates ? vector / 3 : vector) * lanes + lane;
      const Index row = kind == Kind::Gates ? vector % 3 * width + output : output;
      std::uint32_t* words = &encoded[lane * pitch];
      if (output >= width) std::fill_n(words, m.groups, 0);
      scales_[vector * lanes + lane] =
          output < width ? encode(weight + row * depth, m, kernels.int8_offset, words) : 0;
    }
    std::uint32_t* to = words_.data() + vector / 3 * m.groups * panel + vector % 3 * lanes;
    for (Index g = 0; g < m.groups; ++g)
      for (Index lane = 0; lane < lanes; ++lane) to[g * panel + lane] = encoded[lane * pitch + g];
  }
}

}  // namespace bigru
