// Convolutions, with their bias, max pooling and activation applied while the sums are in the cache.
#pragma once

#include "cpu/kernels/linear.h"

namespace bigru {
namespace {

// A patch's rows, filled up to whole tiles.
constexpr Index kMaxWindows = kMaxPatchRows + kTileRows;

// Pooling before the activation gives the same result, since each activation is monotonic.
template <int kVectors, bool kWhole>
BIGRU_INLINE void finish_windows(const Filter& filter, const Patch& patch, Index start, const Vec* sums,
                                 Index pitch) {
  const Index columns = kWhole ? kVectors * kLanes : filter.weight->width - start, pooled = filter.pooled;
  const Function activation = filter.activation;
  Vec bias[kVectors];
  BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) bias[v] =
      load_first(filter.bias + start + v * kLanes, columns - v * kLanes);
  for (Index r = 0; r < patch.count; r += pooled) {
    Vec best[kVectors];
    BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) best[v] = sums[r * pitch + v];
    for (Index other = r + 1; other < r + pooled; ++other) {
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec sum = sums[other * pitch + v];
        best[v] = sum != sum ? sum : greater(best[v], sum);
      }
    }
    float* out = patch.rows[r].out + start;
    BIGRU_UNROLL for (int v = 0; v < kVectors; ++v)
        store_first(out + v * kLanes, columns - v * kLanes, activate(activation, best[v] + bias[v]));
  }
}

// The outputs of one panel, from sums[rows][3].
template <int kVectors = 3>
__attribute__((noinline)) void finish_panel(const Filter& filter, const Patch& patch, Index panel,
                                            const Vec* sums) {
  const Index start = panel * kPanel, columns = filter.weight->width - start;
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) return finish_panel<kVectors - 1>(filter, patch, panel, sums);
  }
  if (columns >= kVectors * kLanes) return finish_windows<kVectors, true>(filter, patch, start, sums, 3);
  finish_windows<kVectors, false>(filter, patch, start, sums, 3);
}

// Copies a window's inputs side by side.
inline void gather(const Filter& filter, const float* corner, float* out) {
  for (Index k = 0, run = filter.run; k < filter.weight->depth; k += run) {
    const float* from = corner + filter.offsets[k];
    each_vector(run,
                [&](Index i, Index left) { store_first(out + k + i, left, load_first(from + i, left)); });
  }
}

// Float32 tiles read the windows where they lie. The other formats, and a few rows, take a copy.
void convolve(const Filter& filter, const Patch& patch) {
  const Matrix& m = *filter.weight;
  const bool in_place = m.format == Format::Float32 && patch.count >= kTileRows;
  const Index count = in_place ? (patch.count + kTileRows - 1) / kTileRows * kTileRows : patch.count;
  Factor x[kMaxWindows];
  float* window = static_cast<float*>(patch.scratch);
  char* scratch = static_cast<char*>(patch.scratch) + word_stride(m.depth);
  for (Index i = 0; i < count; ++i) {
    x[i].data = patch.rows[lesser(i, patch.count - 1)].x;
    if (in_place) continue;
    gather(filter, patch.rows[i].x, window);
    x[i] = factor_of(m, window, scratch);
    if (x[i].data == window) window += word_stride(m.depth) / sizeof(float);
  }
  const Product product(m, x, count, in_place ? filter.offsets : nullptr);
  sweep(patch.first, patch.last, 1, patch.backwards, [&](Index panel, Index) {
    Vec sums[3 * kMaxWindows];
    product.multiply(panel, 1, {sums, 3});
    finish_panel(filter, patch, panel, sums);
  });
}

// One vector of channels, on every row.
template <bool kWhole>
BIGRU_INLINE void sum_taps(const Filter& filter, const Patch& patch, const std::uint32_t* words,
                           Index channel, Vec* sums) {
  constexpr int kRows = 8;
  const Index taps = filter.weight->depth, channels = kWhole ? kLanes : filter.weight->width - channel;
  for (Index first = 0; first < patch.count; first += kRows) {
    const float* x[kRows];
    Vec sum[kRows] = {};
    BIGRU_UNROLL for (int r = 0; r < kRows; ++r) x[r] =
        patch.rows[lesser(first + r, patch.count - 1)].x + channel;
    for (Index tap = 0; tap < taps; ++tap) {
      const Vec weight = load(words + tap * kPanel);
      const Index offset = filter.offsets[tap];
      BIGRU_UNROLL for (int r = 0; r < kRows; ++r) sum[r] =
          mul_add(weight, load_first(x[r] + offset, channels), sum[r]);
    }
    BIGRU_UNROLL for (int r = 0; r < kRows; ++r) sums[3 * (first + r)] = sum[r];
  }
}

void convolve_depthwise(const Filter& filter, const Patch& patch) {
  const Matrix& m = *filter.weight;
  for (Index panel = patch.first; panel < patch.last; ++panel) {
    Vec sums[3 * kMaxPatchRows];
    for (Index vector = 0, channel = panel * kPanel; vector < 3 && channel < m.width;
         ++vector, channel += kLanes) {
      const std::uint32_t* words = m.words + panel * m.groups * kPanel + vector * kLanes;
      if (channel + kLanes <= m.width) {
        sum_taps<true>(filter, patch, words, channel, sums + vector);
      } else {
        sum_taps<false>(filter, patch, words, channel, sums + vector);
      }
    }
    finish_panel(filter, patch, panel, sums);
  }
}

}  // namespace
}  // namespace bigru
