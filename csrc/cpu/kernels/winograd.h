// 3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3), as in Lavin and Gray (2016): four windows take 16
// products instead of 36. The filters are transformed as they are needed, so the model holds no second copy
// of them.
#pragma once

#include "cpu/kernels/convolution.h"

namespace bigru {
namespace {

// A quad's transformed inputs, transformed filters and sums each have 4 x 4 points.
constexpr int kSide = 4, kPoints = kSide * kSide;

BIGRU_INLINE void transform_inputs(Vec& a, Vec& b, Vec& c, Vec& d) {
  const Vec first = a - c, second = b + c, third = c - b, fourth = b - d;
  a = first, b = second, c = third, d = fourth;
}

// One of the four points that three taps give.
template <int kPoint>
BIGRU_INLINE Vec transform_taps(Vec a, Vec b, Vec c) {
  if constexpr (kPoint == 0) return a;
  if constexpr (kPoint == 1) return 0.5f * (a + c + b);
  if constexpr (kPoint == 2) return 0.5f * (a + c - b);
  return c;
}

class Winograd {
 public:
  Winograd(const Filter& filter, const QuadPatch& patch)
      : filter_(filter),
        patch_(patch),
        channels_(filter.channels),
        pitch_(winograd_pitch(channels_)),
        point_pitch_((patch.count | 1) * pitch_),
        sums_(static_cast<Vec*>(patch.scratch)),
        filters_(reinterpret_cast<float*>(sums_ + kMaxWindows * kSumsPitch)),
        inputs_(filters_ + kSide * filter_pitch()) {}

  std::uint64_t run() const {
    for (Index q = 0; q < patch_.count; ++q) fill_inputs(q);
    std::uint64_t failed = 0;
    for (Index panel = patch_.panels.first; panel < patch_.panels.last; ++panel) {
      const Index columns = lesser<Index>(filter_.weight->width - panel * kPanel, kPanel);
      const Index vectors = (columns + kLanes - 1) / kLanes;
      multiply<0>(panel, vectors);
      multiply<1>(panel, vectors);
      multiply<2>(panel, vectors);
      multiply<3>(panel, vectors);
      for (Index q = 0; q < patch_.count; ++q)
        failed |= std::uint64_t{!finish(q, panel * kPanel, columns)} << q;
    }
    return failed;
  }

 private:
  // In vectors, from one quad's sums to the next's. It is odd, so that they spread over the cache's sets.
  static constexpr Index kSumsPitch = 3 * kPoints + 1;

  Index filter_pitch() const { return (channels_ | 1) * kPanel; }

  // A quad that overhangs the image reads its last row or column twice. Only unused results depend on that.
  __attribute__((noinline)) void fill_inputs(Index q) const {
    const Quad& quad = patch_.quads[q];
    const Index down = filter_.offsets[3 * channels_], across = filter_.offsets[channels_];
    const Index rows[] = {0, down, 2 * down, (quad.height + 1) * down};
    const Index columns[] = {0, across, 2 * across, (quad.width + 1) * across};
    const float* corner = quad.corner;
    float* to = inputs_ + q * pitch_;
    const Index point_pitch = point_pitch_;
    each_vector(channels_, [&](Index c, Index left) __attribute__((always_inline)) {
      Vec d[kSide][kSide];
      BIGRU_UNROLL for (int y = 0; y < kSide; ++y) {
        BIGRU_UNROLL for (int x = 0; x < kSide; ++x) d[y][x] =
            load_first(corner + rows[y] + columns[x] + c, left);
        transform_inputs(d[y][0], d[y][1], d[y][2], d[y][3]);
      }
      BIGRU_UNROLL for (int x = 0; x < kSide; ++x) {
        transform_inputs(d[0][x], d[1][x], d[2][x], d[3][x]);
        BIGRU_UNROLL for (int y = 0; y < kSide; ++y) store(to + (y * kSide + x) * point_pitch + c, d[y][x]);
      }
    });
  }

  // One row of points of a panel's filters.
  template <int kRow, Format kFormat>
  __attribute__((noinline)) void fill_filters(Index panel, Index vectors) const {
    const std::uint32_t* words = filter_.weight->words + panel * filter_.weight->groups * kPanel;
    const Index channels = channels_, pitch = filter_pitch();
    float* filters = filters_;
    for (Index c = 0; c < channels; ++c, filters += kPanel) {
      for (Index i = 0; i < vectors * kLanes; i += kLanes) {
        const auto tap = [&](int y, int x) __attribute__((always_inline)) {
          const Index k = (3 * y + x) * channels + c;
          if constexpr (kFormat == Format::Float32) return load(words + k * kPanel + i);
          const Words pairs = load<Words>(words + (k >> 1) * kPanel + i);
          return k & 1 ? later_of(pairs) : earlier_of(pairs);
        };
        Vec g[3];
        BIGRU_UNROLL for (int x = 0; x < 3; ++x) g[x] = transform_taps<kRow>(tap(0, x), tap(1, x), tap(2, x));
        store(filters + i, transform_taps<0>(g[0], g[1], g[2]));
        store(filters + pitch + i, transform_taps<1>(g[0], g[1], g[2]));
        store(filters + 2 * pitch + i, transform_taps<2>(g[0], g[1], g[2]));
        store(filters + 3 * pitch + i, transform_taps<3>(g[0], g[1], g[2]));
      }
    }
  }

  template <int kRow>
  BIGRU_INLINE void multiply(Index panel, Index vectors) const {
    if (filter_.weight->format == Format::Float32) {
      fill_filters<kRow, Format::Float32>(panel, vectors);
    } else {
      fill_filters<kRow, Format::Bfloat16>(panel, vectors);
    }
    for (int x = 0; x < kSide; ++x) multiply_point(kRow * kSide + x, filters_ + x * filter_pitch(), vectors);
  }

  // Only whole tiles can leave out a panel's unused vectors, so for those the last quad is repeated.
  __attribute__((noinline)) void multiply_point(int point, const float* filters, Index vectors) const {
    const Matrix m{.words = reinterpret_cast<const std::uint32_t*>(filters),
                   .width = vectors * kLanes,
                   .depth = channels_,
                   .groups = channels_,
                   .panels = 1,
                   .padding = 3 - vectors};
    const Index rows = vectors < 3 ? (patch_.count + kTileRows - 1) / kTileRows * kTileRows : patch_.count;
    Factor x[kMaxWindows];
    for (Index q = 0; q < rows; ++q)
      x[q].data = inputs_ + point * point_pitch_ + lesser(q, patch_.count - 1) * pitch_;
    Product(m, x, rows).multiply(0, 1, {sums_ + 3 * point, kSumsPitch});
  }

  // Returns whether the results are finite.
  BIGRU_INLINE bool finish(Index q, Index start, Index columns) const {
    const Quad quad = patch_.quads[q];
    const bool pools_rows = filter_.pool_height == 2, pools_columns = filter_.pool_width == 2;
    const Index height = pools_rows ? 1 : quad.height, width = pools_columns ? 1 : quad.width;
    const Function activation = filter_.activation;
    Vec all{};
    for (Index i = 0; i < columns; i += kLanes) {
      const Vec* sums = sums_ + q * kSumsPitch + i / kLanes;
      Vec left[kSide], right[kSide];
      BIGRU_UNROLL for (int y = 0; y < kSide; ++y, sums += 3 * kSide) {
        left[y] = sums[0] + (sums[3] + sums[6]);
        right[y] = (sums[3] - sums[6]) - sums[9];
      }
      Vec results[2][2] = {{left[0] + (left[1] + left[2]), right[0] + (right[1] + right[2])},
                           {(left[1] - left[2]) - left[3], (right[1] - right[2]) - right[3]}};
      all += (results[0][0] + results[0][1]) + (results[1][0] + results[1][1]);
      BIGRU_UNROLL for (int k = 0; k < 2; ++k) {
        if (pools_rows) results[0][k] = greater(results[0][k], results[1][k]);
      }
      BIGRU_UNROLL for (int k = 0; k < 2; ++k) {
        if (pools_columns) results[k][0] = greater(results[k][0], results[k][1]);
      }
      const Vec bias = load_first(filter_.bias + start + i, columns - i);
      BIGRU_UNROLL for (int y = 0; y < 2; ++y) {
        BIGRU_UNROLL for (int x = 0; x < 2; ++x) {
          if (y >= height || x >= width) continue;
          store_first(quad.out + y * quad.out_down + x * quad.out_across + start + i, columns - i,
                      activate(activation, results[y][x] + bias));
        }
      }
    }
    return !any_nan(all - all);
  }

  const Filter& filter_;
  const QuadPatch& patch_;
  Index channels_, pitch_, point_pitch_;
  Vec* sums_;       // [quads][points][3]
  float* filters_;  // [a row of points][channels][a panel]
  float* inputs_;   // [points][quads][channels]
};

std::uint64_t convolve_quads(const Filter& filter, const QuadPatch& patch) {
  return Winograd(filter, patch).run();
}

}  // namespace
}  // namespace bigru
