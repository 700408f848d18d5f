// A plan as the engine runs it: flat instructions over strided operands, with sizes still as expressions.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru {

constexpr int kMaxRank = 6;
constexpr Index kMaxExact = Index{1} << 24;  // ids are held as float32

// A number, a symbol, or two earlier expressions combined. Division rounds down.
struct Expression {
  enum class Kind { Number, Symbol, Add, Mul, Div, Min, Max } kind;
  Index left, right;
};

enum class Space {
  Constant,  // the engine's; such a buffer's `size` is the index of its array
  Start,     // scratch of the start
  Kept,      // written by the start, then shared by a row and its copies
  Step,      // scratch of one step
  State,     // the slots
  Next,      // the slots' next values; trades places with State after each step
  Token,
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

// The first operand is the result, except in the first four. `argument` is given in brackets.
enum class Op {
  Expose,       // [Role] contiguous operands that the outside reads or writes
  Check,        // [expression] SHAPE fault if it is negative
  Guard,        // scalar
  Bind,         // [symbol] scalar
  Size,         // [expression] scalar
  Iota,         // vector
  Map,          // [Function] out, one to three operands
  Gather,       // out [..., width], table [n, width], index [..., 1]
  Scatter,      // [whether to add] out, base, index, values
  Reduce,       // [Reduction] out [..., 1], x [..., n]
  Cumsum,       // out, x
  Softmax,      // [whether logarithmic] out, x
  LayerNorm,    // out, x; `number` is eps
  Matmul,       // out, a, b
  Energy,       // out [n], keys [n, d], query [d], energy [d], bias [n], mask [n]; `number` is the fill.
                // Then maybe exp(2 * keys) and exp(2 * query)
  Host,         // [function] out, any operands
  Linear,       // [Function] out, x, addend; weights: matrix
  GruStep,      // [tabled] out, gates, hidden, maybe x; weights: recurrent, bias, maybe input
  GruSequence,  // [tabled] out, gates, hidden; weights: recurrent, bias.
                // If tabled, `gates` is an index [..., 1] into one more operand, which holds them
};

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

constexpr int arity(Function f) { return f < Function::Add ? 1 : f < Function::Where ? 2 : 3; }
constexpr bool has_result(Op op) { return op > Op::Bind; }
constexpr bool has_weights(Op op) { return op >= Op::Linear; }

}  // namespace bigru
