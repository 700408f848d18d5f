#include "program/layout.h"

#include <algorithm>

#include "cpu/memory.h"
#include "program/ops.h"

namespace bigru {
namespace {

// No operand has more elements, so that sums and products of a few counts cannot overflow.
constexpr Index kMostElements = Index{1} << 36;

struct Extent {
  Space space;
  const float* constant;
  Index start, size;
};

bool resolve(const Operand& operand, const Extent& buffer, const std::vector<ExpressionValue>& values,
             View& view) {
  view = {
      buffer.space, buffer.constant, buffer.start, static_cast<int>(operand.sizes.size()), {}, {}, 0, 0, 0};
  Index elements = 1;
  bool empty = false;
  for (int axis = 0; axis < view.rank; ++axis) {
    const Index size = view.sizes[axis] = values[operand.sizes[axis]].integer;
    if (size < 0 || __builtin_mul_overflow(elements, std::max<Index>(size, 1), &elements)) return false;
    empty |= size == 0;
  }
  if (elements > kMostElements) return false;
  if (!empty) {
    const Index offset = values[operand.offset].integer;
    if (offset < 0 || offset >= buffer.size) return false;
    Index low = offset, high = offset;
    for (int axis = 0; axis < view.rank; ++axis) {
      view.strides[axis] = view.sizes[axis] == 1 ? 1 : values[operand.strides[axis]].integer;
      const Index reach = combine_sizes(Expression::Kind::Mul, view.strides[axis], view.sizes[axis] - 1);
      if (reach < -buffer.size || reach > buffer.size) return false;
      (reach < 0 ? low : high) += reach;
    }
    if (low < 0 || high >= buffer.size) return false;
    view.offset += offset;
  }
  view.count_vectors();
  return true;
}

}  // namespace

Layout::Layout(const Program& program, std::span<const Index> known) : symbols(known.begin(), known.end()) {
  const std::vector<ExpressionValue> values = evaluate(program.expressions, known);
  // Buffers are numbered in order of first use, so binding a symbol moves none that holds a value.
  std::vector<Extent> extents;
  for (const auto& [space, size] : program.buffers) {
    if (space == Space::Constant) {
      extents.push_back({space, program.constants[size].data, 0, program.constants[size].size()});
    } else if (space == Space::Input) {  // the first step and the others each have a name for it
      Index& total = totals[static_cast<int>(space)];
      extents.push_back({space, nullptr, 0, std::clamp<Index>(values[size].integer, 0, kMostElements)});
      total = std::max(total, extents.back().size);
    } else {
      Index& total = totals[static_cast<int>(space)];
      const bool sane =
          values[size].integer >= 0 && values[size].integer <= kMostElements && total <= kMostElements;
      extents.push_back({space, nullptr, total, sane ? values[size].integer : 0});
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
      resolved.fits =
          resolved.fits && definition(instruction.op).fit({program, instruction, values, resolved});
      if (!resolved.fits) resolved.parts = resolved.part_work = 0;
      if (resolved.parts) scratch_bytes = std::max(scratch_bytes, resolved.scratch_bytes);
    }
    if (section.screened >= 0) {
      Resolved& layer = instructions[section.base + section.screened];
      layer.fits = layer.fits && layer.views[0].vectors == 1;
    }
  }
}

}  // namespace bigru
