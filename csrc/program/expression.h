// Sizes, and Python's float arithmetic on them, as functions of a row's symbols.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru {

// Stands for a size that overflowed, divided by zero or needs an unbound symbol.
constexpr Index kUnknown = std::numeric_limits<Index>::min();

// A constant, a symbol, or a function of one or two earlier expressions.
struct Expression {
  // clang-format off
  enum class Kind {
    // Integers. Div rounds down; Int drops the fraction of a float64.
    Number, Symbol, Add, Mul, Div, Min, Max, Int,
    // In float64. A Float's bits are `left`; Round goes to even; comparisons give 0 or 1.
    Float, Sqrt, Log, Log2, Log10, Exp, Abs, Floor, Ceil, Trunc, Round,
    RealAdd, RealSub, RealMul, RealDiv, Pow, Fmod, RealMin, RealMax, Lt, Le, Eq,
  } kind;
  // clang-format on
  Index left, right;

  bool has_operands() const { return kind != Kind::Number && kind != Kind::Symbol && kind != Kind::Float; }
};

struct ExpressionValue {
  Index integer;  // kUnknown for a float64 too
  double real;    // NaN where there is no value
};

Index combine_sizes(Expression::Kind kind, Index a, Index b);

// Symbols that are not yet bound are left out.
std::vector<ExpressionValue> evaluate(std::span<const Expression> expressions,
                                      std::span<const Index> symbols);

}  // namespace bigru
