// Each instruction's comment lists its operands, results first. Its `argument` is given in brackets.
#include "program/ops.h"

#include <algorithm>
#include <cmath>

#include "cpu/memory.h"

namespace bigru {
namespace {

using Shapes = std::vector<std::vector<Index>>;

bool contiguous(const View& view) {
  Index expected = 1;
  for (int axis = view.rank - 1; axis >= 0 && view.count(); expected *= view.sizes[axis--])
    if (view.sizes[axis] != 1 && view.strides[axis] != expected) return false;
  return true;
}

// Whether both have one rank, at least `skipped`, and agree in all but their last `skipped` axes.
bool agree(const View& a, const View& b, int skipped = 0) {
  return a.rank == b.rank && a.rank >= skipped && std::equal(a.sizes, a.sizes + a.rank - skipped, b.sizes);
}

// Joins the axes that every operand walks as one, so that a Map gets long vectors.
void merge_axes(std::span<View> views) {
  int kept = 0;
  for (int axis = 0; axis < views[0].rank; ++axis) {
    const Index size = views[0].sizes[axis];
    if (size == 1) continue;
    const bool joins = kept && std::ranges::all_of(views, [&](const View& view) {
                         return view.strides[kept - 1] == view.strides[axis] * size;
                       });
    kept += !joins;
    for (View& view : views) {
      view.sizes[kept - 1] = joins ? view.sizes[kept - 1] * size : size;
      view.strides[kept - 1] = view.strides[axis];
    }
  }
  // A kernel's inner loop should be long: pairs such as complex numbers are taken column by column.
  // So are colours, from an image that has a plane for each.
  const bool has_planes = kept >= 2 && views.back().strides[kept - 2] == 1;
  const bool turns = kept >= 2 && views[0].sizes[kept - 1] <= 2 + has_planes && views[0].sizes[kept - 2] >= 8;
  for (View& view : views) {
    if (turns) {
      std::swap(view.sizes[kept - 1], view.sizes[kept - 2]);
      std::swap(view.strides[kept - 1], view.strides[kept - 2]);
    }
    view.rank = kept;
    view.count_vectors();
  }
}

bool all_contiguous(const Fitting& v) { return std::ranges::all_of(v.resolved.views, contiguous); }

bool all_unit_step(const Fitting& v) {
  return std::ranges::all_of(v.resolved.views, [](const View& view) { return view.step == 1; });
}

template <Index kOperands>
bool takes(const Signature& s) {
  return s.operands == kOperands;
}

bool fit_scalar(const Fitting& v) { return v[0].rank == 0 && v.work(1, 0); }

bool fit_vectors(const Fitting& v) {
  return agree(v[0], v[1]) && all_unit_step(v) && v.work(v[0].vectors, 12 * v[0].width);
}

// [Role] contiguous operands that the outside reads or writes
constexpr OpDefinition kExpose{
    Op::Expose, Runner::Row, 0,
    [](const Signature& s) {
      if (s.phase == Phase::Start)
        return at_most(s.argument, Role::Slots) && Role(s.argument) >= Role::Inputs;
      if (s.argument == Index(Role::Outputs)) return s.operands == 1;
      return s.operands == 1 && at_most(s.argument, Role::Attention) && Role(s.argument) != Role::Feed;
    },
    [](const Fitting& v) {
      const Role role = Role(v.instruction.argument);
      const bool over_vocabulary = role == Role::Scores || role == Role::Logits || role == Role::Ranking;
      return all_contiguous(v) && (!over_vocabulary || v[0].count() == v.program.vocabulary);
    }};

// [expression] SHAPE fault if it is negative
constexpr OpDefinition kCheck{
    Op::Check, Runner::Row, 0,
    [](const Signature& s) { return s.operands == 0 && indexes(s.argument, s.program.expressions); },
    [](const Fitting& v) { return v.expressions[v.instruction.argument].integer >= 0; }};

// scalar
constexpr OpDefinition kGuard{Op::Guard, Runner::FaultingRow, 0, takes<1>, fit_scalar};

// [symbol] scalar
constexpr OpDefinition kBind{Op::Bind, Runner::Executor, 0,
                             [](const Signature& s) { return s.operands == 1 && s.phase == Phase::Start; },
                             fit_scalar};

// [expression] scalar
constexpr OpDefinition kSize{
    Op::Size, Runner::Row, 1,
    [](const Signature& s) { return s.operands == 1 && indexes(s.argument, s.program.expressions); },
    [](const Fitting& v) {
      v.resolved.value = static_cast<float>(v.expressions[v.instruction.argument].real);
      return !std::isnan(v.resolved.value) && fit_scalar(v);
    }};

// vector
constexpr OpDefinition kIota{Op::Iota, Runner::Row, 1, takes<1>, [](const Fitting& v) {
                               return v[0].rank == 1 && v[0].step == 1 && v.work(1, v[0].width);
                             }};

// [Function] out, one to three operands
constexpr OpDefinition kMap{Op::Map, Runner::Row, 1,
                            [](const Signature& s) {
                              if (!at_most(s.argument, Function::Where)) return false;
                              const Function f = Function(s.argument);
                              return s.operands == (f < Function::Add ? 2 : f < Function::Where ? 3 : 4);
                            },
                            [](const Fitting& v) {
                              for (const View& view : v.resolved.views)
                                if (!agree(view, v[0])) return false;
                              if (v[0].count()) merge_axes(v.resolved.views);
                              const Index each = Function(v.instruction.argument) == Function::Copy ? 2 : 6;
                              return v.work(v[0].vectors * ceil_div(v[0].width, kMapPart),
                                            each * std::min(v[0].width, kMapPart));
                            }};

// out [..., width], table [n, width], index [..., 1]
constexpr OpDefinition kGather{Op::Gather, Runner::FaultingRow, 1, takes<3>, [](const Fitting& v) {
                                 v.work(v[2].vectors, 2 * v[0].width);
                                 v.resolved.parts =
                                     v[2].vectors;  // even a table without columns has its indices checked
                                 return agree(v[0], v[2], 1) && v[2].width == 1 && v[1].rank == 2 &&
                                        v[1].width == v[0].width && all_unit_step(v);
                               }};

// [whether to add] out, base, index, values
constexpr OpDefinition kScatter{Op::Scatter, Runner::FaultingRow, 1, takes<4>, [](const Fitting& v) {
                                  v.work(1, 16 * (v[0].width + v[2].width));
                                  v.resolved.parts = 1;  // even an empty base has its indices checked
                                  return v[0].rank == 1 && v[0].step == 1 && agree(v[0], v[1]) &&
                                         v[2].rank == 1 && agree(v[2], v[3]);
                                }};

// [Reduction] out [..., 1], x [..., n]
constexpr OpDefinition kReduce{
    Op::Reduce, Runner::Row, 1,
    [](const Signature& s) { return s.operands == 2 && at_most(s.argument, Reduction::Argmin); },
    [](const Fitting& v) {
      const Reduction reduction = Reduction(v.instruction.argument);
      const View& x = v[1];
      if (!agree(v[0], x, 1) || v[0].width != 1 || !contiguous(v[0])) return false;
      if (x.width == 0 && reduction != Reduction::Sum) return false;
      if (!reduces_columns(x)) return v.work(x.vectors, 4 * x.width);
      if (x.rank < 2 || x.strides[x.rank - 2] != 1) return false;
      const Index columns = x.sizes[x.rank - 2];
      return v.work(x.vectors / columns, (2 * columns + 128) * x.width);
    }};

// [Accumulation] out, x
constexpr OpDefinition kCumulative{
    Op::Cumulative, Runner::Row, 1,
    [](const Signature& s) { return s.operands == 2 && at_most(s.argument, Accumulation::LogSumExp); },
    fit_vectors};

// [whether logarithmic] out, x
constexpr OpDefinition kSoftmax{Op::Softmax, Runner::Row, 1, takes<2>, fit_vectors};

// out, x; `number` is eps
constexpr OpDefinition kLayerNorm{Op::LayerNorm, Runner::Row, 1, takes<2>, fit_vectors};

// out, a, b
constexpr OpDefinition kMatmul{Op::Matmul, Runner::Row, 1, takes<3>, [](const Fitting& v) {
                                 const View &out = v[0], &a = v[1], &b = v[2];
                                 return agree(out, a, 1) && agree(out, b, 2) && out.width == b.width &&
                                        a.width == b.sizes[b.rank - 2] && out.step == 1 && a.step == 1 &&
                                        (b.step == 1 || takes_dots(b)) &&
                                        v.work(out.vectors, a.width * b.width);
                               }};

// out [n], keys [n, d], query [d], energy [d], bias [n], mask [n], then maybe exp(2 * keys) and
// exp(2 * query); `number` is the fill
constexpr OpDefinition kEnergy{
    Op::Energy, Runner::Row, 1, [](const Signature& s) { return s.operands == 6 || s.operands == 8; },
    [](const Fitting& v) {
      const auto is_vector = [](const View& view, Index n) { return view.rank == 1 && view.width == n; };
      const bool factored = v.resolved.views.size() == 8;
      if (factored && !(agree(v[1], v[6]) && agree(v[2], v[7]) && v[6].step == 1 && v[7].step == 1))
        return false;
      return v[1].rank == 2 && is_vector(v[0], v[1].vectors) && is_vector(v[2], v[1].width) &&
             agree(v[2], v[3]) && agree(v[0], v[4]) && agree(v[0], v[5]) && v[1].step == 1 &&
             v[2].step == 1 && v[3].step == 1 && v.work(v[1].vectors, (factored ? 2 : 6) * v[1].width);
    }};

// [function] out, any operands
constexpr OpDefinition kHost{Op::Host, Runner::Executor, 1,
                             [](const Signature& s) { return s.operands >= 1; }, all_contiguous};

// [how many of the next instructions are its body] position, turns, places [n], maybe stop.
// Each turn has the next of `places` as its position. A turn that leaves `stop` other than 0 is the last.
constexpr OpDefinition kLoop{
    Op::Loop, Runner::Executor, 2, [](const Signature& s) { return s.operands == 3 || s.operands == 4; },
    [](const Fitting& v) {
      const bool stop_fits = v.resolved.views.size() == 3 || v[3].rank == 0;
      return v[0].rank == 0 && v[1].rank == 0 && v[2].rank == 1 && v[2].width <= kMaxExact && stop_fits;
    }};

// Leaves a copy between the first two operands, and adds the sequence's first axis as a fourth.
template <int kSequence>
bool fit_at_position(const Fitting& v) {
  if (v[kSequence].rank == 0 || v[2].rank != 0) return false;
  View& axis = v.resolved.views.emplace_back(v[kSequence]);
  View& entry = v[kSequence];
  axis.rank = 1;
  --entry.rank;
  std::copy_n(axis.sizes + 1, entry.rank, entry.sizes);
  std::copy_n(axis.strides + 1, entry.rank, entry.strides);
  entry.count_vectors();
  if (!agree(v[0], v[1])) return false;
  if (v[0].count()) merge_axes({&v[0], 2});
  return v.work(v[0].vectors, 2 * v[0].width);
}

// out [...], sequence [n, ...], position
constexpr OpDefinition kLoad{Op::Load, Runner::FaultingRow, 1, takes<3>, fit_at_position<1>};

// sequence [n, ...], x [...], position
constexpr OpDefinition kStore{Op::Store, Runner::FaultingRow, 1, takes<3>, fit_at_position<0>};

// [whether the largest] values [..., k], indices [..., k], x [..., n]
constexpr OpDefinition kTopK{Op::TopK, Runner::Row, 2, takes<3>, [](const Fitting& v) {
                               const Index k = v[0].width, n = v[2].width;
                               v.resolved.scratch_bytes = k * Index{sizeof(std::uint64_t)};
                               return agree(v[0], v[1]) && agree(v[0], v[2], 1) && all_unit_step(v) &&
                                      k <= n && n <= kMaxExact && v.work(v[0].vectors, 4 * n + 1024 * k);
                             }};

// The real and imaginary parts of the first bins [..., bins], then those of x [..., n]
constexpr OpDefinition kFft{Op::Fft, Runner::Row, 2, takes<4>, [](const Fitting& v) {
                              const Index n = v[2].width, together = std::min(kFourierPart, v[0].vectors);
                              if (!agree(v[0], v[1]) || !agree(v[2], v[3]) || !agree(v[0], v[2], 1))
                                return false;
                              if (n < 1 || n > kMaxExact || v[0].width > n) return false;
                              v.resolved.scratch_bytes =
                                  fourier_scratch_floats(n, together) * Index{sizeof(float)};
                              return v.work(ceil_div(v[0].vectors, kFourierPart), 64 * n * together);
                            }};

// out [..., n], key [..., 4]
constexpr OpDefinition kUniform{Op::Uniform, Runner::Row, 1, takes<2>, [](const Fitting& v) {
                                  return agree(v[0], v[1], 1) && v[1].width == 4 && all_unit_step(v) &&
                                         v.work(v[0].vectors, 24 * v[0].width);
                                }};

bool names_activation(const Signature& s) {
  const auto is = [&](auto... functions) { return ((s.argument == Index(functions)) || ...); };
  return is(Function::Copy, Function::Relu, Function::Tanh, Function::Sigmoid);
}

// [Function] out, x, addend; weights: matrix
constexpr OpDefinition kLinear{Op::Linear, Runner::Product, 1,
                               [](const Signature& s) {
                                 return s.operands == 3 && s.weights.size() == 1 &&
                                        s.weights[0].size() == 2 && names_activation(s);
                               },
                               [](const Fitting& v) {
                                 return all_unit_step(v) && agree(v[0], v[1], 1) && agree(v[0], v[2]) &&
                                        v[0].width == v.weight(0)[0] && v[1].width == v.weight(0)[1];
                               }};

// [k] as Linear, but only each vector's k largest values are sure to be right. The others stay below those.
constexpr OpDefinition kTopLinear{Op::TopLinear, Runner::Product, 1,
                                  [](const Signature& s) {
                                    return s.operands == 3 && s.weights.size() == 1 &&
                                           s.weights[0].size() == 2 && s.argument >= 1;
                                  },
                                  kLinear.fit};

// The widths of one direction of a recurrent layer, from its matrix [..., gates * units, hidden].
struct CellWidths {
  CellWidths(Index argument, const std::vector<Index>& matrix)
      : cell(Cell(argument)),
        gates(matrix[matrix.size() - 2]),
        units(gates / gate_count(cell)),
        hidden(matrix.back()),
        memory(cell == Cell::Lstm ? units : 0) {}

  bool is_sound() const {
    return gates == units * gate_count(cell) && (hidden == units || cell == Cell::Lstm);
  }

  Cell cell;
  Index gates, units, hidden, memory;
};

// With one operand more, which holds the gates, `gates` is an index [..., 1] into that table.
bool fit_gates(const Fitting& v, Index width) {
  const bool tabled = is_tabled(v.instruction);
  const View& gates = tabled ? v.resolved.views.back() : v[1];
  if (!all_unit_step(v) || (tabled && (gates.rank != 2 || v[1].width != 1))) return false;
  return agree(v[0], v[1], 1) && gates.width == width;
}

// [Cell] out, gates, state, maybe x; weights: recurrent, bias, maybe input
constexpr OpDefinition kRecurrentStep{
    Op::RecurrentStep, Runner::Product, 1,
    [](const Signature& s) {
      if (!at_most(s.argument, Cell::Relu) || s.weights[0].size() != 2 || s.weights.back().empty())
        return false;
      const CellWidths w(s.argument, s.weights[0]);
      Shapes wanted{s.weights[0], {w.gates}};
      if (s.weights.size() == 3) wanted.push_back({w.gates, s.weights.back().back()});
      return w.is_sound() && s.weights == wanted && at_most(s.operands - std::ssize(wanted) - 1, 1);
    },
    [](const Fitting& v) {
      const CellWidths w(v.instruction.argument, v.weight(0));
      if (has_input_product(v.instruction) && !(agree(v[0], v[3], 1) && v[3].width == v.weight(2)[1]))
        return false;
      return fit_gates(v, w.gates) && agree(v[0], v[2], 1) && v[0].width == w.units + w.memory &&
             v[2].width == w.hidden + w.memory;
    }};

// [Cell] out, gates, state; weights: recurrent, bias, maybe projection, maybe the input's matrix and bias.
// With those two, `gates` is the input that they turn into gates.
constexpr OpDefinition kRecurrentSequence{
    Op::RecurrentSequence, Runner::Product, 1,
    [](const Signature& s) {
      if (!at_most(s.argument, Cell::Relu) || s.weights[0].size() != 3) return false;
      const CellWidths w(s.argument, s.weights[0]);
      const Index directions = s.weights[0][0];
      Shapes wanted{s.weights[0], {directions, w.gates}};
      if (w.cell == Cell::Lstm && (s.weights.size() % 2 == 1 || w.hidden != w.units))
        wanted.push_back({directions, w.hidden, w.units});
      if (s.weights.size() >= 4) {
        const std::vector<Index>& input = s.weights.end()[-2];
        if (input.empty() || s.operands != 3) return false;
        wanted.insert(wanted.end(), {{directions * w.gates, input.back()}, {directions * w.gates}});
      }
      return w.is_sound() && s.weights == wanted && at_most(directions - 1, 1) && at_most(s.operands - 3, 1);
    },
    [](const Fitting& v) {
      const CellWidths w(v.instruction.argument, v.weight(0));
      const Index directions = v.weight(0)[0];
      const Index width = has_input_layer(v.instruction) ? v.weight(2 + is_projected(v.instruction))[1]
                                                         : directions * w.gates;
      return fit_gates(v, width) && v[0].rank >= 2 && v[2].rank == v[0].rank - 1 &&
             v[0].width == directions * (w.hidden + w.memory) && v[2].width == v[0].width &&
             std::equal(v[2].sizes, v[2].sizes + v[2].rank - 1, v[0].sizes);
    }};

// [Function] out, windows, with the axes of WindowAxis; weights: [groups, filters, y, x, channels], bias.
// A number other than 0 rules out Winograd's method.
constexpr OpDefinition kConvolution{
    Op::Convolution, Runner::Product, 1,
    [](const Signature& s) {
      const std::vector<Index>& filters = s.weights[0];
      return s.operands == 2 && names_activation(s) && filters.size() == 5 &&
             std::ranges::min(filters) >= 1 && s.weights == Shapes{filters, {filters[0] * filters[1]}};
    },
    [](const Fitting& v) {
      const View &out = v[0], &windows = v[1];
      const std::vector<Index>& filters = v.weight(0);
      if (out.rank != kX + 2 || windows.rank != kChannel + 1 || !all_unit_step(v)) return false;
      const Index pooled = windows.sizes[kPoolY] * windows.sizes[kPoolX];
      return std::equal(out.sizes, out.sizes + kX + 1, windows.sizes) && pooled >= 1 &&
             pooled <= kMaxPatchRows && out.width == filters[0] * filters[1] &&
             windows.sizes[kTapY] == filters[2] && windows.sizes[kTapX] == filters[3] &&
             windows.width == filters[0] * filters[4];
    }};

constexpr OpDefinition kTable[] = {kExpose,        kCheck,
                                   kGuard,         kBind,
                                   kSize,          kIota,
                                   kMap,           kGather,
                                   kScatter,       kReduce,
                                   kCumulative,    kSoftmax,
                                   kLayerNorm,     kMatmul,
                                   kEnergy,        kHost,
                                   kLoop,          kLoad,
                                   kStore,         kTopK,
                                   kFft,           kUniform,
                                   kLinear,        kTopLinear,
                                   kRecurrentStep, kRecurrentSequence,
                                   kConvolution};

static_assert(std::ranges::all_of(kTable,
                                  [](const OpDefinition& each) { return &each - kTable == int(each.op); }));

}  // namespace

bool Fitting::work(Index parts, Index each) const {
  resolved.parts = resolved.views[0].count() ? parts : 0;
  resolved.part_work = each + 128;
  return true;
}

bool is_op(Op op) { return indexes(static_cast<Index>(op), kTable); }

const OpDefinition& definition(Op op) { return kTable[static_cast<int>(op)]; }

}  // namespace bigru
