#include "cpu/row_ops.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "cpu/fourier.h"
#include "cpu/top_k.h"

namespace bigru {
namespace {

void copy_strided(const float* from, Index from_step, Index n, float* to, Index to_step) {
  if (from_step == 0 && to_step == 1) {
    std::fill_n(to, n, *from);
  } else if (from_step == 1 && to_step == 1) {
    std::memmove(to, from, n * sizeof(float));
  } else {
    for (Index i = 0; i < n; ++i) to[i * to_step] = from[i * from_step];
  }
}

// The place of the first NaN, or else of the first value that none beats.
template <class Better>
Index find_extreme(const float* x, Index n, Better better) {
  Index best = 0;
  for (Index i = 0; i < n; ++i) {
    if (std::isnan(x[i])) return i;
    if (better(x[i], x[best])) best = i;
  }
  return best;
}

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

  void map(Index part) const {
    const Index width = views[0].width, pieces = ceil_div(width, kMapPart);
    const Index i = part / pieces, start = part % pieces * kMapPart, n = std::min(kMapPart, width - start);
    const auto piece = [&](int operand) { return vector(operand, i) + start * views[operand].step; };
    const Function function = Function(instruction.argument);
    if (function == Function::Copy && (views[0].step != 1 || views[1].step != 1))
      return copy_strided(piece(1), views[1].step, n, piece(0), views[0].step);
    alignas(64) float staged[4][kMapPart];
    float* operands[4] = {};
    for (int k = 0; k < std::ssize(views); ++k) {
      operands[k] = views[k].step == 1 ? piece(k) : staged[k];
      if (k && views[k].step != 1) copy_strided(piece(k), views[k].step, n, staged[k], 1);
    }
    kernels.map(function, operands[1], operands[2], operands[3], n, operands[0]);
    if (views[0].step != 1) copy_strided(staged[0], 1, n, piece(0), views[0].step);
  }

  void gather(Index i) const {
    const float index = *vector(2, i);
    if (!row.alive() || !row.in_range(index, views[1].vectors)) return;
    kernels.map(Function::Copy, vector(1, static_cast<Index>(index)), nullptr, nullptr, views[0].width,
                vector(0, i));
  }

  // A Load or a Store, whose operand number `sequence` moves with the position.
  void copy_at_position(int sequence, Index i) const {
    const float position = *row.at(views[2]);
    if (!row.alive() || !row.in_range(position, views[3].sizes[0])) return;
    float* ends[] = {vector(0, i), vector(1, i)};
    ends[sequence] += static_cast<Index>(position) * views[3].strides[0];
    copy_strided(ends[1], views[1].step, views[0].width, ends[0], views[0].step);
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

  void reduce_columns(Index block) const {
    const View& x = views[1];
    const Index columns = x.sizes[x.rank - 2];
    const float* first = row.at(x) + x.locate(block, x.rank - 2);
    float* out = row.at(views[0]) + block * columns;
    if (Reduction(instruction.argument) != Reduction::Sum) {
      const Function pick = Reduction(instruction.argument) == Reduction::Max ? Function::Max : Function::Min;
      for (Index j = 0; j < x.width; ++j)
        kernels.map(j ? pick : Function::Copy, first + j * x.step, out, nullptr, columns, out);
      return;
    }
    // In float64, since pooling over a long sequence would lose digits.
    constexpr Index kChunk = 256;
    for (Index start = 0; start < columns; start += kChunk) {
      const Index n = std::min(kChunk, columns - start);
      double sums[kChunk] = {};
      for (Index j = 0; j < x.width; ++j)
        for (Index c = 0; c < n; ++c) sums[c] += first[j * x.step + start + c];
      for (Index c = 0; c < n; ++c) out[start + c] = static_cast<float>(sums[c]);
    }
  }

  void reduce(Index i) const {
    if (reduces_columns(views[1])) return reduce_columns(i);
    const Reduction reduction = Reduction(instruction.argument);
    const float* x = vector(1, i);
    const Index n = views[1].width;
    float& out = row.at(views[0])[i];
    if (reduction == Reduction::Sum) {
      out = kernels.sum(x, n);
    } else if (reduction == Reduction::Max) {
      const Range range = kernels.range(x, n);
      out = range.has_nan ? NAN : range.high;
    } else {
      const Index best = reduction == Reduction::Argmax ? find_extreme(x, n, std::greater{})
                                                        : find_extreme(x, n, std::less{});
      out = reduction == Reduction::Min ? x[best] : static_cast<float>(best);
    }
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

  void best_values(Index i) const {
    top_k(vector(2, i), views[2].width, views[0].width, instruction.argument,
          static_cast<std::uint64_t*>(scratch), vector(0, i), vector(1, i));
  }

  void transforms(Index begin, Index end) const {
    const Index points = views[2].width, total = views[0].vectors;
    const Fourier fourier(kernels, points, std::min(kFourierPart, total), static_cast<float*>(scratch));
    for (Index first = begin * kFourierPart; first < std::min(total, end * kFourierPart);
         first += kFourierPart) {
      const Index count = std::min(kFourierPart, total - first);
      for (Index v = 0; v < count; ++v) {
        copy_strided(vector(2, first + v), views[2].step, points, fourier.input().real + v, count);
        copy_strided(vector(3, first + v), views[3].step, points, fourier.input().imag + v, count);
      }
      const Complex bins = fourier.transform(count);
      for (Index v = 0; v < count; ++v) {
        copy_strided(bins.real + v, count, views[0].width, vector(0, first + v), views[0].step);
        copy_strided(bins.imag + v, count, views[1].width, vector(1, first + v), views[1].step);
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
  if (instruction.op == Op::Energy) return op.energies(begin, end);
  if (instruction.op == Op::Fft) return op.transforms(begin, end);
  for (Index i = begin; i < end; ++i) {
    const Index width = resolved.views[0].width;
    // clang-format off
    switch (instruction.op) {
      case Op::Guard: if (op.element(0, 0) == 0) row.fault = {Cause::Guard, instruction.label.c_str()}; break;
      case Op::Size: op.element(0, 0) = resolved.value; break;
      case Op::Iota: for (Index j = 0; j < width; ++j) op.element(0, j) = static_cast<float>(j); break;
      case Op::Map: op.map(i); break;
      case Op::Gather: op.gather(i); break;
      case Op::Scatter: op.scatter(); break;
      case Op::Load: op.copy_at_position(1, i); break;
      case Op::Store: op.copy_at_position(0, i); break;
      case Op::Reduce: op.reduce(i); break;
      case Op::Cumulative: op.cumulative(i); break;
      case Op::TopK: op.best_values(i); break;
      case Op::Uniform: op.uniform(i); break;
      case Op::Softmax: kernels.softmax(op.vector(1, i), width, instruction.argument, op.vector(0, i)); break;
      case Op::LayerNorm: kernels.layer_norm(op.vector(1, i), width, instruction.number, op.vector(0, i)); break;
      case Op::Matmul: op.matmul(i); break;
      default: break;
    }
    // clang-format on
  }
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
