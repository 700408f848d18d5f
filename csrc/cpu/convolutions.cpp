// Convolutions: the windows of all live rows form one product, as long as they have the same strides.
#include "cpu/executor.h"
#include "cpu/sharing.h"

namespace bigru {
namespace {

bool same_taps(const View& a, const View& b) {
  return std::equal(a.strides + kTapY, a.strides + kChannel + 1, b.strides + kTapY) &&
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
    const Index pooled = windows.sizes[kPoolY] * windows.sizes[kPoolX];
    filter_ = {weights.main[0], workspace.window_offsets.data(), run, weights.bias, activation, pooled};
  }

  void run(ThreadPool& pool) const {
    const Index total = images_.back().last, panels = filter_.weight->panels, pooled = filter_.pooled;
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
  // The results [begin, end), for some panels of each group's filters.
  void convolve(Index begin, Index end, Index first_panel, Index last_panel, int slice) const {
    ProductRow rows[kMaxPatchRows];
    Patch patch{rows, 0, first_panel, last_panel, false, scratch_[slice].data()};
    for (auto image = std::ranges::upper_bound(images_, begin, {}, &Image::last); begin < end; ++image) {
      const View &windows = *image->windows, &results = *image->results;
      const Index width = results.sizes[kX];
      Index y = (begin - image->first) / width, x = (begin - image->first) % width;
      for (; begin < std::min(end, image->last); ++begin) {
        if (patch.count + filter_.pooled > kMaxPatchRows) flush(rows, patch);
        const float* corner = image->corner + y * windows.strides[kY] + x * windows.strides[kX];
        rows[patch.count].out = image->out + y * results.strides[kY] + x * results.strides[kX];
        for (Index i = 0; i < windows.sizes[kPoolY]; ++i)
          for (Index j = 0; j < windows.sizes[kPoolX]; ++j)
            rows[patch.count++].x = corner + i * windows.strides[kPoolY] + j * windows.strides[kPoolX];
        if (++x == width) x = 0, ++y;
      }
    }
    if (patch.count) flush(rows, patch);
  }

  // Runs the patch through each group of filters, and empties it.
  void flush(ProductRow* rows, Patch& patch) const {
    Filter filter = filter_;
    for (const Matrix* group : weights_.main) {
      filter.weight = group;
      (weights_.depthwise ? kernels_.convolve_depthwise : kernels_.convolve)(filter, patch);
      if (group == weights_.main.back()) break;
      filter.bias += group->width;
      for (Index i = 0; i < patch.count; ++i) rows[i].x += channels_;
      for (Index i = 0; i < patch.count; i += filter.pooled) rows[i].out += group->width;
    }
    patch.count = 0;
    patch.backwards = !patch.backwards;
  }

  const Kernels& kernels_;
  const Weights& weights_;
  std::span<const Image> images_;
  const Storage<char>* scratch_;
  Index channels_;  // that one filter reads
  Filter filter_;
};

}  // namespace

void Executor::run_convolution(const Instruction& instruction, Index place, Rows rows) {
  std::vector<Image>& images = workspace->images;
  const auto flush = [&] {
    if (!images.empty())
      Convolution(kernels, engine.weights()[place], Function(instruction.argument), *workspace).run(pool);
    images.clear();
  };
  images.clear();
  for (Row* row : rows) {
    const Resolved* resolved = reach(*row, place);
    if (!resolved || resolved->views[0].count() == 0) continue;
    const View &results = resolved->views[0], &windows = resolved->views[1];
    if (!images.empty() && !same_taps(*images[0].windows, windows)) flush();
    for (Index i = 0; i < results.sizes[kImage]; ++i) {
      const Index first = images.empty() ? 0 : images.back().last;
      images.push_back({row->at(windows) + i * windows.strides[kImage],
                        row->at(results) + i * results.strides[kImage], &windows, &results, first,
                        first + results.sizes[kY] * results.sizes[kX]});
    }
  }
  flush();
}

}  // namespace bigru
