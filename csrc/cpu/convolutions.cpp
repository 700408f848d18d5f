// Convolutions: the windows of all live rows form one product, as long as they have the same strides.
#include <bit>

#include "cpu/executor.h"
#include "cpu/sharing.h"

namespace bigru {
namespace {

constexpr Span kEverything{INT64_MIN, INT64_MAX};

bool same_taps(const View& a, const View& b) {
  return std::equal(a.strides + kPoolY, a.strides + kChannel + 1, b.strides + kPoolY) &&
         std::equal(a.sizes + kPoolY, a.sizes + kTapY, b.sizes + kPoolY);
}

// Lists where each input of a window lies, and returns how many at a time lie side by side.
Index list_offsets(const View& windows, Index channels, std::vector<Index>& offsets) {
  offsets.clear();
  for (Index y = 0; y < windows.sizes[kTapY]; ++y)
    for (Index x = 0; x < windows.sizes[kTapX]; ++x)
      for (Index c = 0; c < channels; ++c)
        offsets.push_back(y * windows.strides[kTapY] + x * windows.strides[kTapX] + c);
  return windows.strides[kTapX] == channels ? windows.sizes[kTapX] * channels : channels;
}

// The offsets from an image's corner between which its values other than zero lie. Padding lies outside.
Span find_content(const float* corner, const View& windows) {
  Index end = 1;
  for (int axis = kY; axis <= kChannel; ++axis) {
    if (windows.strides[axis] < 0) return kEverything;
    end += (windows.sizes[axis] - 1) * windows.strides[axis];
  }
  constexpr Index kBlock = 16;
  const auto is_zero = [&](Index start) {
    std::uint32_t bits = 0;
    for (Index i = 0; i < kBlock; ++i) bits |= std::bit_cast<std::uint32_t>(corner[start + i]);
    return bits == 0;
  };
  Span content{0, end};
  while (content.last - content.first > kBlock && is_zero(content.first)) content.first += kBlock;
  while (content.last - content.first > kBlock && is_zero(content.last - kBlock)) content.last -= kBlock;
  return content;
}

// How many quads cover an image along kY or kX.
Index quads_along(const View& windows, int axis) {
  return ceil_div(windows.sizes[axis] * windows.sizes[axis + kPoolY - kY], 2);
}

// How many quads the image has, or 0 if the direct way is the faster or the only one. That may depend on
// nothing but the layer and this image, since the two ways round differently.
Index count_quads(const View& windows, const Weights& weights) {
  constexpr Index kLeastChannels = 16, kLeastQuads = 16;
  const Matrix& m = *weights.main[0];
  if (weights.main.size() > 1 || weights.depthwise || rounds_inputs(m.format) || !m.finite) return 0;
  if (std::min(m.width, windows.sizes[kChannel]) < kLeastChannels) return 0;
  for (int axis : {kY, kX}) {
    const int pool = axis + kPoolY - kY, tap = axis + kTapY - kY;
    const Index block = windows.sizes[pool], step = windows.strides[tap];
    if (windows.sizes[tap] != 3 || block > 2 || windows.sizes[axis] * block < 2) return 0;
    if (windows.sizes[axis] > 1 && windows.strides[axis] != block * step) return 0;
    if (block > 1 && windows.strides[pool] != step) return 0;
  }
  const Index quads = quads_along(windows, kY) * quads_along(windows, kX);
  return quads >= kLeastQuads ? quads : 0;
}

// More quads at a time share the transformed filters, until their inputs outgrow the cache.
Index quads_in_a_patch(Index channels) { return channels <= 128 ? kMaxPatchRows : kMaxPatchRows / 2; }

class Convolution {
 public:
  Convolution(const Kernels& kernels, const Weights& weights, Function activation, Workspace& workspace)
      : kernels_(kernels),
        weights_(weights),
        images_(workspace.images),
        scratch_(workspace.patch_scratch.data()) {
    const View& windows = *images_[0].windows;
    channels_ = weights.depthwise ? 1 : windows.sizes[kChannel] / std::ssize(weights.main);
    const Index run = list_offsets(windows, channels_, workspace.window_offsets);
    for (Index y = 0; y < windows.sizes[kPoolY]; ++y)
      for (Index x = 0; x < windows.sizes[kPoolX]; ++x)
        corners_[pooled_++] = y * windows.strides[kPoolY] + x * windows.strides[kPoolX];
    filter_ = {
        weights.main[0],       workspace.window_offsets.data(), run,      channels_, weights.bias, activation,
        windows.sizes[kPoolY], windows.sizes[kPoolX],           corners_, nullptr};
  }

  void run_in_quads(ThreadPool& pool) const {
    constexpr Index kGrain = 8;  // whole tiles
    const Index total = images_.back().last_quad, most = quads_in_a_patch(channels_);
    const Index each = work_of(kMaxPatchRows, 2 * weight_count(*filter_.weight, kernels_)) / kMaxPatchRows;
    const Index panels = filter_.weight->panels;
    // Each patch transforms the filters, so with one patch the threads share those.
    if (const int slices = pool.slices(total * each, panels / 2); total <= most && slices > 1) {
      std::atomic<std::uint64_t> failed = 0;
      pool.run(slices, total * each, [&](int slice) {
        failed |= convolve_quads(0, total, {panels * slice / slices, panels * (slice + 1) / slices}, slice);
      });
      return redo_directly(0, failed, 0);
    }
    const Index round = most * pool.threads() * ceil_div(ThreadPool::kRound, most * each);
    for (Index start = 0; start < total; start += round) {
      const Index count = std::min(round, total - start), grains = ceil_div(count, kGrain);
      const int slices = pool.slices(count * each, grains);
      const Index patches = std::min(grains, round_up(ceil_div(count, most), slices));
      const auto edge = [&](Index i) { return start + std::min(grains * i / patches * kGrain, count); };
      share_evenly(pool, slices, count * each, patches, [&](int slice, Index begin, Index end) {
        for (Index i = begin; i < end; ++i)
          redo_directly(edge(i), convolve_quads(edge(i), edge(i + 1), {0, panels}, slice), slice);
      });
    }
  }

  void run(ThreadPool& pool) const {
    const Index total = images_.back().last, panels = filter_.weight->panels, pooled = pooled_;
    const Index weights = weight_count(*filter_.weight, kernels_) * std::ssize(weights_.main);
    const Index patch = kMaxPatchRows / pooled;  // in results
    const Index round =
        patch * pool.threads() * ceil_div(ThreadPool::kRound, work_of(kMaxPatchRows, weights));
    for (Index start = 0; start < total; start += round) {
      const Index count = std::min(round, total - start), work = work_of(count * pooled, weights);
      const int slices = pool.slices(work, std::max(count, panels));
      // A few windows wait for the weights, so each thread takes a share of those.
      if (count * pooled < kMaxPatchRows * slices && panels >= 2 * slices) {
        pool.run(slices, work, [&](int slice) {
          convolve(start, start + count, panels * slice / slices, panels * (slice + 1) / slices, slice);
        });
        continue;
      }
      const Index piece = std::min(ceil_div(patch, 2), ceil_div(count, slices));
      share_evenly(pool, slices, work, ceil_div(count, piece), [&](int slice, Index begin, Index end) {
        convolve(start + begin * piece, start + std::min(end * piece, count), 0, panels, slice);
      });
    }
  }

 private:
  // A quad's first result, and how many it has.
  struct QuadPlace {
    const Image& image;
    Index y, x, height, width;
  };

  QuadPlace place_of(Index quad) const {
    const Image& image = *std::ranges::upper_bound(images_, quad, {}, &Image::last_quad);
    const Index* sizes = image.results->sizes;
    const Index high = filter_.pool_height == 2 ? 1 : 2, wide = filter_.pool_width == 2 ? 1 : 2;
    const Index across = quads_along(*image.windows, kX), number = quad - image.first_quad;
    const Index y = number / across * high, x = number % across * wide;
    return {image, y, x, std::min(high, sizes[kY] - y), std::min(wide, sizes[kX] - x)};
  }

  // The quads [begin, end), which are one patch. Returns a bit for each that failed.
  std::uint64_t convolve_quads(Index begin, Index end, Span panels, int slice) const {
    Quad quads[kMaxPatchRows];
    for (Index i = begin; i < end; ++i) {
      const auto [image, y, x, height, width] = place_of(i);
      const Index *windows = image.windows->strides, *results = image.results->strides;
      quads[i - begin] = {image.corner + y * windows[kY] + x * windows[kX],
                          image.out + y * results[kY] + x * results[kX],
                          results[kY],
                          results[kX],
                          height * filter_.pool_height,
                          width * filter_.pool_width};
    }
    return kernels_.convolve_quads(filter_, {quads, end - begin, panels, scratch_[slice].data()});
  }

  // Winograd's differences turn an infinity into NaN, where the model may keep it.
  void redo_directly(Index first_quad, std::uint64_t failed, int slice) const {
    for (; failed; failed &= failed - 1) {
      const auto [image, y, x, height, width] = place_of(first_quad + std::countr_zero(failed));
      for (Index line = y; line < y + height; ++line) {
        const Index first = image.first + line * image.results->sizes[kX] + x;
        convolve(first, first + width, 0, filter_.weight->panels, slice);
      }
    }
  }

  // The results [begin, end), for some panels of each group's filters.
  void convolve(Index begin, Index end, Index first_panel, Index last_panel, int slice) const {
    const Index most = kMaxPatchRows / pooled_;
    ProductRow rows[kMaxPatchRows];
    Span inputs[kMaxPatchRows];
    Patch patch{rows, 0, first_panel, last_panel, false, scratch_[slice].data()};
    for (auto image = std::ranges::upper_bound(images_, begin, {}, &Image::last); begin < end; ++image) {
      const View &windows = *image->windows, &results = *image->results;
      const Index width = results.sizes[kX], stop = std::min(end, image->last);
      for (Index count; begin < stop; begin += count) {
        const Index y = (begin - image->first) / width, x = (begin - image->first) % width;
        const Index corner = y * windows.strides[kY] + x * windows.strides[kX];
        float* out = image->out + y * results.strides[kY] + x * results.strides[kX];
        count = std::min({width - x, stop - begin, most - patch.count});
        for (Index i = 0; i < filter_.pool_height; ++i) {
          const Span own = inputs_of(*image, corner + i * windows.strides[kPoolY], count);
          const Span others = patch.count ? inputs[i] : own;
          inputs[i] = {std::min(own.first, others.first), std::max(own.last, others.last)};
        }
        for (Index i = 0; i < count; ++i) {
          rows[patch.count].x = image->corner + corner + i * windows.strides[kX];
          rows[patch.count++].out = out + i * results.strides[kX];
        }
        if (patch.count == most) flush(rows, inputs, patch);
      }
    }
    if (patch.count) flush(rows, inputs, patch);
  }

  // The inputs of a line of blocks at one level, less the rows of taps that meet only zeros above and below.
  Span inputs_of(const Image& image, Index corner, Index blocks) const {
    const View& windows = *image.windows;
    const Index height = windows.sizes[kTapY], stride = windows.strides[kTapY];
    const Index length = (blocks - 1) * windows.strides[kX] +
                         (windows.sizes[kPoolX] - 1) * windows.strides[kPoolX] +
                         (windows.sizes[kTapX] - 1) * windows.strides[kTapX] + windows.sizes[kChannel];
    Span taps{0, height};
    while (taps.first < taps.last && corner + taps.first * stride + length <= image.content.first)
      ++taps.first;
    while (taps.first < taps.last && corner + (taps.last - 1) * stride >= image.content.last) --taps.last;
    const Index each = windows.sizes[kTapX] * channels_;
    return {taps.first * each, taps.last * each};
  }

  // Runs the patch through each group of filters, and empties it.
  void flush(ProductRow* rows, const Span* inputs, Patch& patch) const {
    Filter filter = filter_;
    filter.inputs = inputs;
    for (const Matrix* group : weights_.main) {
      filter.weight = group;
      (weights_.depthwise ? kernels_.convolve_depthwise : kernels_.convolve)(filter, patch);
      if (group == weights_.main.back()) break;
      filter.bias += group->width;
      for (Index i = 0; i < patch.count; ++i) {
        rows[i].x += channels_;
        rows[i].out += group->width;
      }
    }
    patch.count = 0;
    patch.backwards = !patch.backwards;
  }

  const Kernels& kernels_;
  const Weights& weights_;
  std::span<const Image> images_;
  const Storage<char>* scratch_;
  Index channels_;  // that one filter reads
  Index pooled_ = 0, corners_[kMaxPatchRows];
  Filter filter_;
};

}  // namespace

void Executor::run_convolution(const Instruction& instruction, Index place, Rows rows) {
  const Weights& weights = engine.weights()[place];
  std::vector<Image>& images = workspace->images;
  const auto is_in_quads = [&] { return images.back().last_quad > 0; };
  const auto flush = [&] {
    if (images.empty()) return;
    const Convolution convolution(kernels, weights, Function(instruction.argument), *workspace);
    if (is_in_quads()) {
      const Index channels = images[0].windows->sizes[kChannel];
      for (Storage<char>& bytes : workspace->patch_scratch)
        bytes.reserve(winograd_bytes(channels, quads_in_a_patch(channels)));
      convolution.run_in_quads(pool);
    } else {
      convolution.run(pool);
    }
    images.clear();
  };
  images.clear();
  for (Row* row : rows) {
    const Resolved* resolved = reach(*row, place);
    if (!resolved || resolved->views[0].count() == 0) continue;
    const View &results = resolved->views[0], &windows = resolved->views[1];
    const Index quads = instruction.number ? 0 : count_quads(windows, weights);
    if (!images.empty() && (!same_taps(*images[0].windows, windows) || is_in_quads() != (quads > 0))) flush();
    for (Index i = 0; i < results.sizes[kImage]; ++i) {
      const Index first = images.empty() ? 0 : images.back().last;
      const Index first_quad = images.empty() ? 0 : images.back().last_quad;
      const float* corner = row->at(windows) + i * windows.strides[kImage];
      const bool may_skip = windows.sizes[kTapY] > 1 && !weights.depthwise && !quads;
      images.push_back({corner, row->at(results) + i * results.strides[kImage], &windows, &results, first,
                        first + results.sizes[kY] * results.sizes[kX], first_quad, first_quad + quads,
                        may_skip ? find_content(corner, windows) : kEverything});
    }
  }
  flush();
}

}  // namespace bigru
