// A plan as the engine runs it: flat instructions over strided operands, with sizes still as expressions.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "program/expression.h"

namespace bigru {

constexpr int kMaxRank = 8;                  // of an operand; a convolution's windows have the most
constexpr Index kMaxExact = Index{1} << 24;  // ids are held as float32

enum class Space {
  Constant,  // the engine's; such a buffer's `size` is the index of its array
  Start,     // scratch of the start
  Kept,      // written by the start, then shared by a row and its copies
  Step,      // scratch of one step
  State,     // the slots
  Next,      // the slots' next values; trades places with State after each step
  Input,     // what one step is given: a token's id, or a frame
};
constexpr int kSpaces = 7;

struct Buffer {
  Space space;
  Index size;  // an expression
};

// All but `buffer` are expressions, counted in floats.
struct Operand {
  Index buffer, offset;
  std::vector<Index> sizes, strides;
};

// In the order of the table in ops.cpp, which gives each one's operands.
// clang-format off
enum class Op {
  Expose, Check, Guard, Bind, Size, Iota, Map, Gather, Scatter, Reduce, Cumulative, Softmax, LayerNorm, Matmul,
  Energy, Host, Loop, Load, Store, TopK, Fft, Uniform,
  Linear, TopLinear, RecurrentStep, RecurrentSequence, Convolution,
};
// clang-format on

enum class Accumulation { Sum, Product, Max, LogSumExp };
enum class Reduction { Sum, Max, Min, Argmax, Argmin };

// A step's roles double as the bits of Instruction::needed_for.
enum class Role { Feed, Scores, Logits, Ranking, Attention, Screen, Inputs, Outputs, Slots };
constexpr int kRoles = 9;
constexpr unsigned bit(Role role) { return 1u << static_cast<int>(role); }

struct Instruction {
  Op op;
  Index argument = 0;
  std::vector<Operand> operands = {};
  std::vector<Index> weights = {};  // constants
  float number = 0;
  unsigned needed_for = ~0u;
  std::string label = {};  // of a guard or a host call
};

// The caller keeps the data alive and unchanged.
struct Constant {
  const float* data;
  std::vector<Index> shape;

  Index size() const;
};

enum class Phase { Start, First, Step };

struct Section {
  std::vector<Instruction> instructions;
  Index screened = -1;  // the Linear whose result is the ranking; Role::Screen computes its operands

  // Set by validate():
  Index base = 0;                       // the place of its first instruction among all sections'
  std::array<Index, kRoles> exposed{};  // the place of each role's Expose among all, or -1
};

struct Program {
  Index input_symbols = 0, symbols = 0, vocabulary = 0;
  std::vector<Expression> expressions;
  std::vector<Constant> constants;
  std::vector<Buffer> buffers;
  std::array<Section, 3> sections;  // by Phase; the steps are empty in a forward pass

  const Section& section(Phase phase) const { return sections[static_cast<int>(phase)]; }
  bool has(Phase phase) const { return !section(phase).instructions.empty(); }

  // Checks all that does not depend on a row's sizes, or throws std::invalid_argument.
  void validate();
};

// Throws std::invalid_argument.
void require(bool condition, const char* message);

template <class Items>
bool indexes(Index i, const Items& items) {
  return i >= 0 && i < std::ssize(items);
}

template <class Enum>
bool at_most(Index value, Enum last) {
  return value >= 0 && value <= static_cast<Index>(last);
}

}  // namespace bigru
