#include "cpu/row_ops.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "cpu/fourier.h"
#include "cpu/top_k.h"

namespace bigru {
namespace {

std::uint64_t split_mix(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

struct RowOp {
  const Kernels& kernels;
  const Instruction& instruction;
  const std::vector<View>& views;
  Row& row;
  void* scratch;

  float* vector(int operand, Index i) const { return row.at(views[operand]) + views[operand].vector(i); }
  float& element(int operand, Index i) const { return row.at(views[operand])[i * views[operand].step]; }

  // From vector i on, as far as the vectors lie evenly spaced.
  Block block(int operand, Index i) const {
    const View& view = views[operand];
    return {vector(operand, i), view.rank > 1 ? view.strides[view.rank - 2] : 0, view.step};
  }

  // Calls body(first, count) for each such run among the vectors [begin, end).
  template <class Body>
  void each_run(const View& view, Index begin, Index end, Body body) const {
    if (view.rank <= 2) return body(begin, end - begin);
    const Index run = view.sizes[view.rank - 2];
    for (Index count; begin < end; begin += count)
      body(begin, count = std::min(end - begin, run - begin % run));
  }

  void guard() const {
    if (element(0, 0) == 0) row.fault = {Cause::Guard, instruction.label.c_str()};
  }

  void size(float value) const { element(0, 0) = value; }

  void iota() const {
    for (Index i = 0; i < views[0].width; ++i) element(0, i) = static_cast<float>(i);
  }

  void map(Index begin, Index end) const {
    const auto apply = [&](Index first, Index count, Index start, Index width) {
      Block operands[4];
      for (int k = 0; k < std::ssize(views); ++k) {
        operands[k] = block(k, first);
        operands[k].data += start * operands[k].step;
      }
      kernels.map(Function(instruction.argument), count, width, operands);
    };
    const Index width = views[0].width;
    if (width <= kMapPart)
      return each_run(views[0], begin, end, [&](Index first, Index count) { apply(first, count, 0, width); });
    const Index pieces = ceil_div(width, kMapPart);
    for (Index part = begin; part < end; ++part) {
      const Index start = part % pieces * kMapPart;
      apply(part / pieces, 1, start, std::min(kMapPart, width - start));
    }
  }

  void gather(Index i) const {
    const float index = *vector(2, i);
    if (!row.alive() || !row.in_range(index, views[1].vectors)) return;
    const Block ends[] = {block(0, i), block(1, static_cast<Index>(index))};
    if (views[0].width == 1) {
      *ends[0].data = *ends[1].data;
    } else {
      kernels.map(Function::Copy, 1, views[0].width, ends);
    }
  }

  // A Load or a Store, whose operand number `sequence` moves with the position.
  void copy_at_position(int sequence, Index begin, Index end) const {
    const float position = *row.at(views[2]);
    if (!row.in_range(position, views[3].sizes[0])) return;
    each_run(views[0], begin, end, [&](Index first, Index count) {
      Block ends[] = {block(0, first), block(1, first)};
      ends[sequence].data += static_cast<Index>(position) * views[3].strides[0];
      kernels.map(Function::Copy, count, views[0].width, ends);
    });
  }

  void scatter() const {
    for (Index i = 0; i < views[0].width; ++i) element(0, i) = element(1, i);
    for (Index i = 0; i < views[2].width; ++i) {
      const float index = element(2, i);
      if (!row.in_range(index, views[0].width)) return;
      float& target = element(0, static_cast<Index>(index));
      target = instruction.argument ? target + element(3, i) : element(3, i);
    }
  }

  void reduce(Index begin, Index end) const {
    const View& x = views[1];
    const Reduction reduction = Reduction(instruction.argument);
    const Index each = reduces_columns(x) ? x.sizes[x.rank - 2] : 1;
    each_run(x, begin * each, end * each, [&](Index first, Index count) {
      const Block run = block(1, first);
      float* out = row.at(views[0]) + first;
      if (reduction != Reduction::Sum) {
        const bool largest = reduction == Reduction::Max || reduction == Reduction::Argmax;
        kernels.extremes(largest, reduction >= Reduction::Argmax, count, x.width, run, out);
      } else if (reduces_columns(x)) {
        kernels.column_sums(run.data, run.step, x.width, count, out);
      } else {
        for (Index v = 0; v < count; ++v) out[v] = kernels.sum(run.data + v * run.stride, x.width);
      }
    });
  }

  void cumulative(Index i) const {
    const float* x = vector(1, i);
    float* out = vector(0, i);
    const auto accumulate = [&](auto combine) {
      double total = 0;
      for (Index j = 0; j < views[0].width; ++j)
        out[j] = static_cast<float>(total = j ? combine(total, double{x[j]}) : x[j]);
    };
    switch (Accumulation(instruction.argument)) {
      case Accumulation::Sum:
        return accumulate(std::plus{});
      case Accumulation::Product:
        return accumulate(std::multiplies{});
      case Accumulation::Max:
        return accumulate([](double a, double b) { return b > a || std::isnan(b) ? b : a; });
      case Accumulation::LogSumExp:
        return accumulate([](double a, double b) {
          return a == b ? a + std::numbers::ln2 : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
        });
    }
  }

  void softmax(Index i) const {
    kernels.softmax(vector(1, i), views[0].width, instruction.argument, vector(0, i));
  }

  void layer_norm(Index i) const {
    kernels.layer_norm(vector(1, i), views[0].width, instruction.number, vector(0, i));
  }

  void best_values(Index i) const {
    top_k(vector(2, i), views[2].width, views[0].width, instruction.argument,
          static_cast<std::uint64_t*>(scratch), vector(0, i), vector(1, i));
  }

  [[gnu::noinline]] void transforms(Index begin, Index end) const {
    const Index points = views[2].width, total = views[0].vectors;
    const Fourier fourier(kernels, points, std::min(kFourierPart, total), static_cast<float*>(scratch));
    for (Index first = begin * kFourierPart; first < std::min(total, end * kFourierPart);
         first += kFourierPart) {
      const Index count = std::min(kFourierPart, total - first);
      for (int part : {2, 3}) {
        const float* vectors[kFourierPart];
        for (Index v = 0; v < count; ++v) vectors[v] = vector(part, first + v);
        kernels.interleave(vectors, count, points, views[part].step,
                           part == 2 ? fourier.input().real : fourier.input().imag);
      }
      const Complex bins = fourier.transform(count);
      for (Index v = 0; v < count; ++v) {
        float *real = vector(0, first + v), *imag = vector(1, first + v);
        for (Index j = 0; j < views[0].width; ++j) {
          real[j * views[0].step] = bins.real[j * count + v];
          imag[j * views[1].step] = bins.imag[j * count + v];
        }
      }
    }
  }

  void uniform(Index i) const {
    constexpr std::uint64_t kStep = 0x9E3779B97F4A7C15;
    constexpr int kKeyBits = 21;
    const auto key = [pieces = vector(1, i)](int k) {
      return is_index(pieces[k], kMaxExact) ? static_cast<std::uint64_t>(pieces[k]) : 0;
    };
    const std::uint64_t seed = key(0) + (key(1) << kKeyBits) + (key(2) << 2 * kKeyBits);
    std::uint64_t state = split_mix(split_mix(seed) + (key(3) + 1) * kStep);
    float* out = vector(0, i);
    for (Index j = 0; j < views[0].width; ++j)
      out[j] = static_cast<float>(split_mix(state += kStep) >> 40 | 1) * 0x1p-24f;
  }

  void matmul(Index i) const {
    const View& b = views[2];
    const Index depth = views[1].width;
    const float* matrix = row.at(b) + b.locate(i / views[0].sizes[b.rank - 2], b.rank - 2);
    const float* a = vector(1, i);
    float* out = vector(0, i);
    if (!takes_dots(b)) return kernels.mix_rows(a, matrix, b.strides[b.rank - 2], depth, b.width, out);
    for (Index j = 0; j < b.width; ++j) out[j] = kernels.dot(a, matrix + j * b.step, depth);
  }

  // Where exp(2 * key) has overflowed or vanished, a query within 33 of zero leaves tanh saturated anyway.
  bool may_factor_energy() const {
    if (views.size() < 8) return false;
    const Range range = kernels.range(vector(7, 0), views[7].width);
    return range.low > 1e-28f && range.high < 1e28f && !range.has_nan;
  }

  void energies(Index begin, Index end) const {
    const bool factored = may_factor_energy();
    const auto energy = factored ? kernels.factored_energy : kernels.energy;
    const int keys = factored ? 6 : 1;
    const float *query = vector(keys + 1, 0), *weight = vector(3, 0);
    for (Index i = begin; i < end; ++i) {
      const bool masked = element(5, i) != 0;
      element(0, i) = masked ? instruction.number
                             : energy(vector(keys, i), query, weight, views[1].width) + element(4, i);
    }
  }
};

}  // namespace

void run_parts(const Kernels& kernels, const Instruction& instruction, const Resolved& resolved, Row& row,
               Index begin, Index end, void* scratch) {
  const RowOp op{kernels, instruction, resolved.views, row, scratch};
  const auto each = [&](void (RowOp::*part)(Index) const) {
    for (Index i = begin; i < end; ++i) (op.*part)(i);
  };
  // clang-format off
  switch (instruction.op) {
    case Op::Guard: return op.guard();
    case Op::Size: return op.size(resolved.value);
    case Op::Iota: return op.iota();
    case Op::Map: return op.map(begin, end);
    case Op::Gather: return each(&RowOp::gather);
    case Op::Scatter: return op.scatter();
    case Op::Reduce: return op.reduce(begin, end);
    case Op::Cumulative: return each(&RowOp::cumulative);
    case Op::Softmax: return each(&RowOp::softmax);
    case Op::LayerNorm: return each(&RowOp::layer_norm);
    case Op::Matmul: return each(&RowOp::matmul);
    case Op::Energy: return op.energies(begin, end);
    case Op::Load: return op.copy_at_position(1, begin, end);
    case Op::Store: return op.copy_at_position(0, begin, end);
    case Op::TopK: return each(&RowOp::best_values);
    case Op::Fft: return op.transforms(begin, end);
    case Op::Uniform: return each(&RowOp::uniform);
    default: return;
  }
  // clang-format on
}

void run_row(const Kernels& kernels, const Section& section, Index begin, Index end, unsigned roles, Row& row,
             void* scratch) {
  for (Index i = begin; i < end; ++i) {
    const Instruction& instruction = section.instructions[i];
    if (!(instruction.needed_for & roles)) continue;
    const Resolved* resolved = reach(row, section.base + i);
    if (!resolved) return;
    if (resolved->parts) run_parts(kernels, instruction, *resolved, row, 0, resolved->parts, scratch);
  }
}

}  // namespace bigru
