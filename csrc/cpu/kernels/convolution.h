// Convolutions, with their bias, max pooling and activation applied while the sums are in the cache.
#pragma once

#include "cpu/kernels/linear.h"

namespace bigru {
namespace {

// A patch's windows are filled up to whole tiles.
constexpr Index kSpareWindows = 8, kMaxWindows = kMaxPatchRows + kSpareWindows;
static_assert(kTileRows <= kSpareWindows);

// Pooling before the activation gives the same result, since each activation is monotonic.
template <int kVectors, bool kWhole>
BIGRU_INLINE void finish_windows(const Filter& filter, const Patch& patch, Index start, const Vec* sums) {
  const Index columns = kWhole ? kVectors * kLanes : filter.weight->width - start, count = patch.count;
  const Index windows = count * filter.pool_height * filter.pool_width;
  const Function activation = filter.activation;
  const ProductRow* rows = patch.rows;
  Vec bias[kVectors];
  BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) bias[v] =
      load_first(filter.bias + start + v * kLanes, columns - v * kLanes);
  for (Index r = 0; r < count; ++r) {
    Vec best[kVectors];
    BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) best[v] = sums[3 * r + v];
    for (Index other = r + count; other < windows; other += count) {
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) best[v] = maximum(best[v], sums[3 * other + v]);
    }
    float* out = rows[r].out + start;
    BIGRU_UNROLL for (int v = 0; v < kVectors; ++v)
        store_first(out + v * kLanes, columns - v * kLanes, activate(activation, best[v] + bias[v]));
  }
}

// The outputs of one panel, from sums[windows of a block][rows][3].
template <int kVectors = 3>
__attribute__((noinline)) void finish_panel(const Filter& filter, const Patch& patch, Index panel,
                                            const Vec* sums) {
  const Index start = panel * kPanel, columns = filter.weight->width - start;
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) return finish_panel<kVectors - 1>(filter, patch, panel, sums);
  }
  if (columns >= kVectors * kLanes) return finish_windows<kVectors, true>(filter, patch, start, sums);
  finish_windows<kVectors, false>(filter, patch, start, sums);
}

// Lists the corners of the patch's windows in the order of their sums, and then a tile's worth of spare ones.
// Returns how many windows there are.
BIGRU_INLINE Index list_windows(const Filter& filter, const Patch& patch, Factor* windows) {
  const Index blocks = patch.count, each = filter.pool_height * filter.pool_width;
  for (Index i = 0; i < each; ++i)
    for (Index r = 0, corner = filter.corners[i]; r < blocks; ++r) windows++->data = patch.rows[r].x + corner;
  for (Index i = 0; i < kSpareWindows; ++i) windows[i].data = patch.rows[0].x;
  return blocks * each;
}

// Copies a window's inputs side by side.
inline void gather(const Filter& filter, const float* corner, float* out) {
  for (Index k = 0, run = filter.run; k < filter.weight->depth; k += run) {
    const float* from = corner + filter.offsets[k];
    each_vector(run,
                [&](Index i, Index left) { store_first(out + k + i, left, load_first(from + i, left)); });
  }
}

// Tiles read the windows where they lie. Inputs that are rounded, and a few windows, take a copy.
void convolve(const Filter& filter, const Patch& patch) {
  const Matrix& m = *filter.weight;
  Factor x[kMaxWindows];
  const Index windows = list_windows(filter, patch, x), level = patch.count * filter.pool_width;
  const bool narrow = is_narrow(m, filter.channels);
  const bool in_place =
      narrow || ((m.format == Format::Float32 || m.format == Format::Bfloat16) && windows >= kTileRows);
  float* window = static_cast<float*>(patch.scratch);
  char* scratch = static_cast<char*>(patch.scratch) + word_stride(m.depth);
  for (Index i = 0; !in_place && i < windows; ++i) {
    gather(filter, static_cast<const float*>(x[i].data), window);
    x[i] = factor_of(m, window, scratch);
    if (x[i].data == window) window += word_stride(m.depth) / sizeof(float);
  }
  sweep(patch.first, patch.last, 1, patch.backwards, [&](Index panel, Index) {
    Vec sums[3 * kMaxWindows];
    fetch_results(patch, panel, m.width);
    if (narrow) multiply_narrow(m, x, windows, filter.offsets, filter.channels, sums);
    // One product for all the levels of a block that have the same inputs.
    for (Index first = 0, last = 1; !narrow && first < filter.pool_height; first = last++) {
      const Span inputs = filter.inputs[first];
      const auto is_alike = [&](Span other) {
        return other.first == inputs.first && other.last == inputs.last;
      };
      while (last < filter.pool_height && is_alike(filter.inputs[last])) ++last;
      const Index count = (last - first) * level, padded = (count + kTileRows - 1) / kTileRows * kTileRows;
      Product product(m, x + first * level, in_place ? padded : count, in_place ? filter.offsets : nullptr);
      product.narrow_to(inputs);
      product.multiply(panel, 1, {sums + 3 * first * level, 3});
    }
    finish_panel(filter, patch, panel, sums);
  });
}

// One vector of channels, in every window.
template <bool kWhole>
BIGRU_INLINE void sum_taps(const Filter& filter, const Factor* windows, Index count,
                           const std::uint32_t* words, Index channel, Vec* sums) {
  constexpr int kRows = kSpareWindows;
  const Index taps = filter.weight->depth, channels = kWhole ? kLanes : filter.weight->width - channel;
  for (Index first = 0; first < count; first += kRows) {
    const float* x[kRows];
    Vec sum[kRows] = {};
    BIGRU_UNROLL for (int r = 0; r < kRows; ++r) x[r] = static_cast<const float*>(windows[first + r].data);
    for (Index tap = 0; tap < taps; ++tap) {
      const Vec weight = load(words + tap * kPanel);
      const Index offset = filter.offsets[tap] + channel;
      BIGRU_UNROLL for (int r = 0; r < kRows; ++r) sum[r] =
          mul_add(weight, load_first(x[r] + offset, channels), sum[r]);
    }
    BIGRU_UNROLL for (int r = 0; r < kRows; ++r) sums[3 * (first + r)] = sum[r];
  }
}

void convolve_depthwise(const Filter& filter, const Patch& patch) {
  const Matrix& m = *filter.weight;
  Factor x[kMaxWindows];
  const Index windows = list_windows(filter, patch, x);
  for (Index panel = patch.first; panel < patch.last; ++panel) {
    Vec sums[3 * kMaxPatchRows];
    fetch_results(patch, panel, m.width);
    for (Index vector = 0, channel = panel * kPanel; vector < 3 && channel < m.width;
         ++vector, channel += kLanes) {
      const std::uint32_t* words = m.words + panel * m.groups * kPanel + vector * kLanes;
      if (channel + kLanes <= m.width) {
        sum_taps<true>(filter, x, windows, words, channel, sums + vector);
      } else {
        sum_taps<false>(filter, x, windows, words, channel, sums + vector);
      }
    }
    finish_panel(filter, patch, panel, sums);
  }
}

}  // namespace
}  // namespace bigru
