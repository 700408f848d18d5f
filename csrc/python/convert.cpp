#include "python/convert.h"

#include <pybind11/stl.h>

#include <ranges>

namespace bigru::bindings {
namespace {

template <class Enum>
Enum read_enum(py::handle object) {
  return static_cast<Enum>(object.cast<int>());
}

Instruction read_instruction(const py::tuple& fields) {
  Instruction instruction{read_enum<Op>(fields[0]), fields[1].cast<Index>()};
  for (py::handle item : fields[2]) {
    auto [buffer, offset, sizes, strides] =
        item.cast<std::tuple<Index, Index, std::vector<Index>, std::vector<Index>>>();
    instruction.operands.push_back({buffer, offset, std::move(sizes), std::move(strides)});
  }
  instruction.weights = fields[3].cast<std::vector<Index>>();
  instruction.number = fields[4].cast<float>();
  instruction.needed_for = fields[5].cast<unsigned>();
  instruction.label = fields[6].cast<std::string>();
  return instruction;
}

template <class T>
Array<T> padded(const std::vector<Output>& outputs, std::vector<T> Output::* field, Index longest, T pad) {
  Array<T> array({std::ssize(outputs), longest});
  T* line = array.mutable_data();
  for (const Output& output : outputs) {
    std::fill(std::ranges::copy(output.*field, line).out, line + longest, pad);
    line += longest;
  }
  return array;
}

template <class T, class Field>
Array<T> column(const std::vector<Output>& outputs, Field field) {
  Array<T> array(std::ssize(outputs));
  std::ranges::transform(outputs, array.mutable_data(),
                         [&](const Output& output) { return static_cast<T>(field(output)); });
  return array;
}

py::object write_output(const Program& program, std::span<const Sequence> sequences, std::size_t which) {
  const auto rows = sequences | std::views::transform(&Sequence::row);
  const auto view = [&](const Row& row) -> const View& {
    return row.layout->exposed(program.section(Phase::Start), Role::Outputs)[which];
  };
  const auto model = std::ranges::find_if(rows, &Row::alive);
  const bool alike = model != rows.end() && std::ranges::all_of(rows, [&](const Row& row) {
                       return !row.alive() || std::ranges::equal(view(row).shape(), view(*model).shape());
                     });
  if (!alike) {
    py::list list;
    for (const Row& row : rows) {
      if (!row.alive()) {
        list.append(Array<float>(0));
        continue;
      }
      list.append(to_array<float>(row.at(view(row)), {view(row).shape().begin(), view(row).shape().end()}));
    }
    return list;
  }
  std::vector<Index> shape{std::ssize(rows)};
  for (Index size : view(*model).shape()) shape.push_back(size);
  Array<float> array(std::move(shape));
  const Index count = view(*model).count();
  float* out = array.mutable_data();
  for (const Row& row : rows)
    out = row.alive() ? std::copy_n(row.at(view(row)), count, out) : std::fill_n(out, count, 0.0f);
  return array;
}

}  // namespace

Program read_program(py::handle source, py::list& held) try {
  Program program;
  program.input_symbols = source.attr("input_symbols").cast<Index>();
  program.symbols = source.attr("symbols").cast<Index>();
  program.vocabulary = source.attr("vocabulary").cast<Index>();
  for (auto [kind, left, right] :
       source.attr("expressions").cast<std::vector<std::tuple<int, Index, Index>>>())
    program.expressions.push_back({Expression::Kind(kind), left, right});
  for (auto [space, size] : source.attr("buffers").cast<std::vector<std::pair<int, Index>>>())
    program.buffers.push_back({Space(space), size});
  for (py::handle item : source.attr("constants")) {
    py::object aligned = as_array<float>(item);
    if (!aligned.attr("flags").attr("aligned").cast<bool>()) aligned = aligned.attr("copy")();
    const Array<float> array = as_array<float>(aligned);
    held.append(array);
    program.constants.push_back({array.data(), {array.shape(), array.shape() + array.ndim()}});
  }
  const py::list sections = source.attr("sections");
  require(sections.size() == program.sections.size(),
          "the program is malformed: it must have three sections");
  for (std::size_t i = 0; i < sections.size(); ++i) {
    for (py::handle item : sections[i].attr("instructions"))
      program.sections[i].instructions.push_back(read_instruction(py::reinterpret_borrow<py::object>(item)));
    program.sections[i].screened = sections[i].attr("screened").cast<Index>();
  }
  return program;
} catch (const py::cast_error&) {
  throw std::invalid_argument("the program is malformed: a field has the wrong type or is too large");
}

py::list write_faults(const std::vector<RowFault>& faults) {
  py::list list;
  for (const auto& [row, fault] : faults)
    list.append(py::make_tuple(row, static_cast<int>(fault.cause), fault.label, fault.index, fault.size));
  return list;
}

py::tuple write_decoded(const std::vector<Output>& outputs, const Request& request,
                        const std::vector<RowFault>& faults) {
  const auto length = [](const Output& output) { return std::ssize(output.tokens); };
  Index longest = 0;
  for (const Output& output : outputs) longest = std::max(longest, length(output));
  py::object logprobs = py::none(), attention = py::none();
  if (request.logprobs) logprobs = padded(outputs, &Output::logprobs, longest, 0.0f);
  if (request.attention) {
    py::list list;
    for (const Output& output : outputs)
      list.append(to_array(output.attention.data(), {length(output), output.attention_width}));
    attention = list;
  }
  return py::make_tuple(
      padded(outputs, &Output::tokens, longest, request.pad_id), column<Index>(outputs, length),
      column<std::uint8_t>(outputs, std::mem_fn(&Output::finish)),
      column<Index>(outputs, std::mem_fn(&Output::kept)), logprobs, attention, write_faults(faults));
}

py::list write_outputs(const Program& program, std::span<const Sequence> sequences) {
  const Section& start = program.section(Phase::Start);
  py::list outputs;
  for (std::size_t i = 0; i < start.instructions[start.exposed[Index(Role::Outputs)]].operands.size(); ++i)
    outputs.append(write_output(program, sequences, i));
  return outputs;
}

py::list write_hypotheses(const std::vector<std::vector<Hypothesis>>& rows) {
  py::list lists;
  for (const std::vector<Hypothesis>& row : rows) {
    py::list list;
    for (const auto& [tokens, logprobs, score, finish] : row) {
      list.append(py::make_tuple(to_array(tokens.data(), {std::ssize(tokens)}),
                                 to_array(logprobs.data(), {std::ssize(logprobs)}), score,
                                 static_cast<int>(finish)));
    }
    lists.append(list);
  }
  return lists;
}

}  // namespace bigru::bindings
