#include "program/layout.h"

#include <algorithm>
#include <limits>

#include "cpu/memory.h"

namespace bigru {
namespace {

// Stands for a size that overflowed, divided by zero or needs an unbound symbol.
constexpr Index kUnknown = std::numeric_limits<Index>::min();
// No operand has more elements, so that sums and products of a few counts cannot overflow.
constexpr Index kMostElements = Index{1} << 36;

Index combine(Expression::Kind kind, Index a, Index b) {
  if (a == kUnknown || b == kUnknown) return kUnknown;
  Index result;
  switch (kind) {
    case Expression::Kind::Add:
      return __builtin_add_overflow(a, b, &result) ? kUnknown : result;
    case Expression::Kind::Mul:
      return __builtin_mul_overflow(a, b, &result) ? kUnknown : result;
    case Expression::Kind::Div:
      return b == 0 ? kUnknown : a / b - (a % b != 0 && (a < 0) != (b < 0));
    default:
      return kind == Expression::Kind::Min ? std::min(a, b) : std::max(a, b);
  }
}

std::vector<Index> evaluate(const Program& program, std::span<const Index> symbols) {
  std::vector<Index> values;
  values.reserve(program.expressions.size());
  for (const auto& [kind, left, right] : program.expressions) {
    if (kind == Expression::Kind::Number) {
      values.push_back(left);
    } else if (kind == Expression::Kind::Symbol) {
      values.push_back(left < std::ssize(symbols) ? symbols[left] : kUnknown);
    } else {
      values.push_back(combine(kind, values[left], values[right]));
    }
  }
  return values;
}

struct Extent {
  Space space;
  const float* constant;
  Index start, size;
};

void count_lines(View& view) {
  view.lines = 1;
  for (int axis = 0; axis + 1 < view.rank; ++axis) view.lines *= view.sizes[axis];
  view.width = view.rank ? view.sizes[view.rank - 1] : 1;
  view.step = view.width > 1 && view.lines ? view.strides[view.rank - 1] : 1;
}

bool resolve(const Operand& operand, const Extent& buffer, const std::vector<Index>& values, View& view) {
  view = {
      buffer.space, buffer.constant, buffer.start, static_cast<int>(operand.sizes.size()), {}, {}, 0, 0, 0};
  Index elements = 1;
  bool empty = false;
  for (int axis = 0; axis < view.rank; ++axis) {
    const Index size = view.sizes[axis] = values[operand.sizes[axis]];
    if (size < 0 || __builtin_mul_overflow(elements, std::max<Index>(size, 1), &elements)) return false;
    empty |= size == 0;
  }
  if (elements > kMostElements) return false;
  if (!empty) {
    const Index offset = values[operand.offset];
    if (offset < 0 || offset >= buffer.size) return false;
    Index low = offset, high = offset;
    for (int axis = 0; axis < view.rank; ++axis) {
      view.strides[axis] = view.sizes[axis] == 1 ? 1 : values[operand.strides[axis]];
      const Index reach = combine(Expression::Kind::Mul, view.strides[axis], view.sizes[axis] - 1);
      if (reach < -buffer.size || reach > buffer.size) return false;
      (reach < 0 ? low : high) += reach;
    }
    if (low < 0 || high >= buffer.size) return false;
    view.offset += offset;
  }
  count_lines(view);
  return true;
}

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

// Joins the axes that every operand walks as one, so that a Map gets long lines.
void merge_axes(std::vector<View>& views) {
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
  for (View& view : views) {
    view.rank = kept;
    count_lines(view);
  }
}

bool fit_weighted(const Program& program, const Instruction& instruction, const std::vector<View>& v) {
  if (!std::ranges::all_of(v, [](const View& view) { return view.step == 1; })) return false;
  const auto shape = [&](int i) -> auto& { return program.constants[instruction.weights[i]].shape; };
  const Index depth = shape(0).back();
  if (instruction.op == Op::Linear)
    return agree(v[0], v[1], 1) && agree(v[0], v[2]) && v[0].width == shape(0)[0] && v[1].width == depth;
  const bool tabled = instruction.argument;
  const View& gates = tabled ? v.back() : v[1];
  if (tabled && (gates.rank != 2 || v[1].width != 1)) return false;
  if (!agree(v[0], v[1], 1) || gates.width != 3 * v[0].width || v[2].width != v[0].width) return false;
  if (instruction.op == Op::GruStep) {
    const bool input_fits =
        instruction.weights.size() == 2 || (agree(v[0], v[3], 1) && v[3].width == shape(2)[1]);
    return agree(v[0], v[2]) && v[0].width == depth && input_fits;
  }
  return v[0].rank >= 2 && v[2].rank == v[0].rank - 1 && v[0].width == shape(0)[0] * depth &&
         std::equal(v[2].sizes, v[2].sizes + v[2].rank - 1, v[0].sizes);
}

// Checks the relations between an instruction's operands, and counts its work.
bool fit(const Program& program, const Instruction& instruction, const std::vector<Index>& values,
         Resolved& r) {
  std::vector<View>& v = r.views;
  const auto work = [&](Index parts, Index each) {
    r.parts = v.empty() || v[0].count() ? parts : 0;
    r.part_work = each + 128;
    return true;
  };
  const auto is_vector = [](const View& view, Index n) { return view.rank == 1 && view.width == n; };
  switch (instruction.op) {
    case Op::Expose: {
      const Role role = Role(instruction.argument);
      const bool over_vocabulary = role == Role::Scores || role == Role::Logits || role == Role::Ranking;
      return std::ranges::all_of(v, contiguous) && (!over_vocabulary || v[0].count() == program.vocabulary);
    }
    case Op::Host:
      return std::ranges::all_of(v, contiguous);
    case Op::Check:
      return values[instruction.argument] >= 0;
    case Op::Size:
      r.value = values[instruction.argument];
      return r.value != kUnknown && v[0].rank == 0 && work(1, 0);
    case Op::Guard:
    case Op::Bind:
      return v[0].rank == 0 && work(1, 0);
    case Op::Iota:
      return v[0].rank == 1 && v[0].step == 1 && work(1, v[0].width);
    case Op::Map: {
      if (!std::ranges::all_of(v, [&](const View& view) { return agree(view, v[0]); })) return false;
      if (v[0].count()) merge_axes(v);
      const Index each = Function(instruction.argument) == Function::Copy ? 2 : 6;
      return work(v[0].lines * ceil_div(v[0].width, kMapPart), each * std::min(v[0].width, kMapPart));
    }
    case Op::Gather:
      r.parts = v[2].lines;  // even a table without columns has its indices checked
      r.part_work = 2 * v[0].width + 128;
      return agree(v[0], v[2], 1) && v[2].width == 1 && v[1].rank == 2 && v[1].width == v[0].width &&
             v[0].step == 1 && v[1].step == 1;
    case Op::Scatter:
      r.parts = 1;
      r.part_work = 16 * (v[0].width + v[2].width);
      return v[0].rank == 1 && v[0].step == 1 && agree(v[0], v[1]) && v[2].rank == 1 && agree(v[2], v[3]);
    case Op::Reduce: {
      const Reduction reduction = Reduction(instruction.argument);
      if (!agree(v[0], v[1], 1) || v[0].width != 1 || !contiguous(v[0])) return false;
      if (v[1].width == 0 && reduction != Reduction::Sum) return false;
      if (!reduces_columns(v[1])) return work(v[1].lines, 4 * v[1].width);
      if (v[1].rank < 2 || v[1].strides[v[1].rank - 2] != 1 || reduction > Reduction::Min) return false;
      const Index columns = v[1].sizes[v[1].rank - 2];
      return work(v[1].lines / columns, (2 * columns + 128) * v[1].width);
    }
    case Op::Cumsum:
    case Op::Softmax:
    case Op::LayerNorm:
      return agree(v[0], v[1]) && v[0].step == 1 && v[1].step == 1 && work(v[0].lines, 12 * v[0].width);
    case Op::Matmul:
      return agree(v[0], v[1], 1) && agree(v[0], v[2], 2) && v[0].width == v[2].width &&
             v[1].width == v[2].sizes[v[2].rank - 2] && v[0].step == 1 && v[1].step == 1 &&
             (v[2].step == 1 || takes_dots(v[2])) && work(v[0].lines, v[1].width * v[2].width);
    case Op::Energy: {
      const bool factored = v.size() == 8;
      if (factored && !(agree(v[1], v[6]) && agree(v[2], v[7]) && v[6].step == 1 && v[7].step == 1))
        return false;
      return v[1].rank == 2 && is_vector(v[0], v[1].lines) && is_vector(v[2], v[1].width) &&
             agree(v[2], v[3]) && agree(v[0], v[4]) && agree(v[0], v[5]) && v[1].step == 1 &&
             v[2].step == 1 && v[3].step == 1 && work(v[1].lines, (factored ? 2 : 6) * v[1].width);
    }
    default:
      return fit_weighted(program, instruction, v);
  }
}

}  // namespace

Layout::Layout(const Program& program, std::span<const Index> known) : symbols(known.begin(), known.end()) {
  const std::vector<Index> values = evaluate(program, known);
  // Buffers are numbered in order of first use, so binding a symbol moves none that holds a value.
  std::vector<Extent> extents;
  for (const auto& [space, size] : program.buffers) {
    if (space == Space::Constant) {
      extents.push_back({space, program.constants[size].data, 0, program.constants[size].size()});
    } else if (space == Space::Token) {
      extents.push_back({space, nullptr, 0, 1});
    } else {
      Index& total = totals[static_cast<int>(space)];
      const bool sane = values[size] >= 0 && values[size] <= kMostElements && total <= kMostElements;
      extents.push_back({space, nullptr, total, sane ? values[size] : 0});
      total += round_up(extents.back().size, 16);
    }
  }
  for (const Section& section : program.sections) {
    for (const Instruction& instruction : section.instructions) {
      Resolved& resolved = instructions.emplace_back();
      resolved.views.resize(instruction.operands.size());
      resolved.fits = true;
      for (std::size_t i = 0; i < resolved.views.size() && resolved.fits; ++i) {
        const Operand& operand = instruction.operands[i];
        resolved.fits = resolve(operand, extents[operand.buffer], values, resolved.views[i]);
      }
      resolved.fits = resolved.fits && fit(program, instruction, values, resolved);
      if (!resolved.fits) resolved.parts = resolved.part_work = 0;
    }
    if (section.screened >= 0) {
      Resolved& layer = instructions[section.base + section.screened];
      layer.fits = layer.fits && layer.views[0].lines == 1;
    }
  }
}

}  // namespace bigru
