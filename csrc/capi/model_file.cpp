#include "capi/model_file.h"

#include <bit>
#include <cstring>

#include "capi/container.h"
#include "capi/errors.h"
#include "capi/json.h"
#include "capi/names.h"

namespace bigru::capi {
namespace {

constexpr Index kProgramVersion = 1;

// Something that a later release may have written.
struct UnknownName {
  std::string name;
};

template <class Names>
auto named(const Names& names, const Json& name) {
  for (const auto& [known, value] : names)
    if (known == text(name)) return value;
  throw UnknownName{text(name)};
}

// Validation knows the range of each enum.
template <class Enum>
Enum numbered(const Json& value) {
  require(std::in_range<int>(integer(value)), "a number is out of range");
  return static_cast<Enum>(integer(value));
}

// A constant's rows lie in one of the file's tensors, which the plan may use as well.
void add_constant(const Json& entry, const Contents& contents, StoredProgram& stored) {
  const std::vector<Index> shape = integers(entry.at("shape"));
  const std::string_view source = contents.bytes_of(text(entry.at("tensor")), "F32");
  const Index count = element_count(shape), width = shape.empty() ? 1 : shape.back();
  const Index offset = integer(entry.at("offset")), stride = integer(entry.at("row_stride"));
  const Index available = static_cast<Index>(source.size() / sizeof(float)), rows = count ? count / width : 0;
  const bool is_inside = offset >= 0 && offset <= available - width && stride >= width &&
                         (!rows || rows - 1 <= (available - width - offset) / stride);
  require(!rows || is_inside, "a constant lies outside its tensor");
  std::vector<float>& values = stored.constants.emplace_back(std::max<Index>(count, 1));  // never null
  for (Index row = 0; row < rows; ++row)
    std::memcpy(&values[row * width], &source[(offset + row * stride) * sizeof(float)],
                width * sizeof(float));
  stored.program.constants.push_back({values.data(), shape});
}

Instruction read_instruction(const Json& fields) {
  const Json& argument = fields.at(1);
  Instruction instruction{named(kOpNames, fields.at(0))};
  instruction.argument = argument.is_string() ? Index(named(kFunctionNames, argument)) : integer(argument);
  for (const Json& x : items(fields.at(2)))
    instruction.operands.push_back(
        {integer(x.at(0)), integer(x.at(1)), integers(x.at(2)), integers(x.at(3))});
  instruction.weights = integers(fields.at(3));
  instruction.number = std::bit_cast<float>(static_cast<std::uint32_t>(integer(fields.at(4))));
  instruction.needed_for = static_cast<unsigned>(integer(fields.at(5)));
  instruction.label = text(fields.at(6));
  return instruction;
}

StoredProgram read_program(const Json& entry, const Contents& contents, const ModelFile& model) {
  StoredProgram stored;
  Program& program = stored.program;
  program.input_symbols = integer(entry.at("input_symbols"));
  program.symbols = integer(entry.at("symbols"));
  program.vocabulary = model.vocabulary;
  for (const Json& x : items(entry.at("expressions")))
    program.expressions.push_back({numbered<Expression::Kind>(x.at(0)), integer(x.at(1)), integer(x.at(2))});
  for (const Json& x : items(entry.at("constants"))) add_constant(x, contents, stored);
  for (const Json& x : items(entry.at("buffers")))
    program.buffers.push_back({numbered<Space>(x.at(0)), integer(x.at(1))});
  for (std::size_t i = 0; i < program.sections.size(); ++i) {
    const Json& section = entry.at("sections").at(i);
    for (const Json& x : items(section.at("instructions")))
      program.sections[i].instructions.push_back(read_instruction(x));
    program.sections[i].screened = integer(section.at("screened"));
  }
  program.validate();
  return stored;
}

void read_signature(const Json& entry, ModelFile& model) {
  for (const Json& x : items(entry.at("inputs")))
    model.inputs.push_back({text(x.at("name")), text(x.at("dtype")), integers(x.at("shape"))});
  for (const Json& x : items(entry.at("outputs")))
    model.outputs.push_back(
        {text(x.at("name")), text(x.at("dtype")), integer(x.at("index")), integer(x.at("batch_axis"))});
  model.draws_noise = entry.at("draws_noise").get<bool>();
  model.vocabulary = integer(entry.at("vocabulary"));
  model.bos_id = integer(entry.at("bos_id"));
  model.eos_ids = integers(entry.at("eos_ids"));
  model.precision = text(entry.at("precision"));
}

void check_signature(const ModelFile& model, const Program& program) {
  for (const InputSpec& input : model.inputs) {
    require(input.shape.size() <= BIGRU_MAX_RANK, "an input has too many axes");
    for (Index size : input.shape) require(size >= -program.input_symbols, "an input has an unknown symbol");
  }
  if (model.stream) return;  // its program takes frames, which StreamModel checks
  const Section& start = program.section(Phase::Start);
  const auto exposed = [&](Role role) { return start.instructions[start.exposed[Index(role)]].operands; };
  require(program.vocabulary == 0 || program.has(Phase::Step), "a decoder has no step");
  require(model.inputs.size() + model.draws_noise == exposed(Role::Inputs).size(), "the inputs do not fit");
  require(program.input_symbols <= kMaxRank * std::ssize(model.inputs) &&
              program.input_symbols == model.programs[0].program.input_symbols,
          "the inputs do not give the symbols");
  const std::vector<Operand> outputs = exposed(Role::Outputs);
  for (const OutputSpec& output : model.outputs)
    require(indexes(output.index, outputs), "there is no such output");
}

SpellingTable read_spellings(const Contents& contents, const std::string& name) {
  if (!contents.tensors.contains(name)) return {};
  return {values_of<std::uint8_t>(contents.bytes_of(name, "U8")),
          values_of<Index>(contents.bytes_of(name + ".offsets", "I64"))};
}

std::vector<bigru_field> read_fields(const Json& entries, std::size_t count) {
  std::vector<bigru_field> fields;
  for (const Json& x : items(entries))
    fields.push_back(
        {x.at("offset").get<size_t>(), x.at("width").get<size_t>(), x.at("in_summary").get<bool>()});
  require(fields.size() == count, "the fields do not fit the signature");
  return fields;
}

StreamSpec read_stream(const Json& entry, const ModelFile& model) {
  const Json& timing = entry.at("timing");
  const auto number = [&](const char* name) { return integer(timing.at(name)); };
  return {{number("input_width"), number("output_width"), number("hop"), number("lead"), number("rate"),
           number("lag"), number("first_step"), number("steady_step"), integers(timing.at("final_lengths")),
           integers(timing.at("final_steps"))},
          number("delay"),
          text(entry.at("fingerprint")),
          read_fields(entry.at("inputs"), model.inputs.size()),
          read_fields(entry.at("outputs"), model.outputs.size())};
}

ModelFile read_model(const Json& entry, const Contents& contents) {
  ModelFile model;
  read_signature(entry, model);
  if (entry.contains("stream")) model.stream = read_stream(entry.at("stream"), model);
  for (const Json& x : items(entry.at("programs"))) {
    model.programs.push_back(read_program(x, contents, model));
    check_signature(model, model.programs.back().program);
  }
  require(!model.programs.empty(), "it has no program");
  model.spellings = read_spellings(contents, "spellings");
  model.source_spellings = read_spellings(contents, "source_spellings");
  return model;
}

void check_support(const Json& entry, const std::string& name) {
  const Index version = integer(entry.at("version"));
  if (version < kProgramVersion)
    throw Error(BIGRU_UNSUPPORTED, name + " holds an older release's program; " + kHowToConvert);
  if (version > kProgramVersion)
    throw Error(BIGRU_UNSUPPORTED, name + " holds a newer release's program; upgrade the library to open it");
  if (entry.contains("refusal"))
    throw Error(BIGRU_UNSUPPORTED, name + " runs only in Python: " + text(entry.at("refusal")));
}

}  // namespace

ModelFile read_model_file(std::string_view file, const std::string& name) try {
  const Contents contents = read_container("model", file, name);
  if (!contents.tensors.contains("program"))
    throw Error(BIGRU_UNSUPPORTED, name + " holds no program; " + kHowToConvert);
  return blaming_the_file(name + " is malformed", [&] {
    const Json entry = Json::parse(contents.bytes_of("program", "U8"));
    check_support(entry, name);
    return read_model(entry, contents);
  });
} catch (const UnknownName& unknown) {
  throw Error(BIGRU_UNSUPPORTED, name + " uses '" + unknown.name + "', which needs a newer library");
}

}  // namespace bigru::capi
