#include "program/expression.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace bigru {
namespace {

using Kind = Expression::Kind;

double real_function(Kind kind, double a, double b) {
  // clang-format off
  switch (kind) {
    case Kind::Sqrt: return std::sqrt(a);
    case Kind::Log: return std::log(a);
    case Kind::Log2: return std::log2(a);
    case Kind::Log10: return std::log10(a);
    case Kind::Exp: return std::exp(a);
    case Kind::Abs: return std::abs(a);
    // Python rounds to an int, which has no negative zero.
    case Kind::Floor: return std::floor(a) + 0.0;
    case Kind::Ceil: return std::ceil(a) + 0.0;
    case Kind::Trunc: return std::trunc(a) + 0.0;
    case Kind::Round: return std::nearbyint(a) + 0.0;
    case Kind::RealAdd: return a + b;
    case Kind::RealSub: return a - b;
    case Kind::RealMul: return a * b;
    case Kind::RealDiv: return b == 0 ? NAN : a / b;
    case Kind::Pow: return std::pow(a, b);
    case Kind::Fmod: return std::fmod(a, b);
    case Kind::RealMin: return std::min(a, b);
    case Kind::RealMax: return std::max(a, b);
    case Kind::Lt: return a < b;
    case Kind::Le: return a <= b;
    default: return a == b;
  }
  // clang-format on
}

// NaN where Python would raise.
double combine_reals(Kind kind, double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  const double result = real_function(kind, a, b);
  return std::isinf(result) && std::isfinite(a) && std::isfinite(b) ? NAN : result;
}

ExpressionValue integer(Index value) { return {value, value == kUnknown ? NAN : static_cast<double>(value)}; }

ExpressionValue value_of(const Expression& expression, std::span<const ExpressionValue> earlier,
                         std::span<const Index> symbols) {
  const auto& [kind, left, right] = expression;
  if (kind == Kind::Number) return integer(left);
  if (kind == Kind::Symbol) return integer(left < std::ssize(symbols) ? symbols[left] : kUnknown);
  if (kind == Kind::Float) return {kUnknown, std::bit_cast<double>(left)};
  const ExpressionValue &a = earlier[left], &b = earlier[right];
  if (kind == Kind::Int) return integer(std::abs(a.real) < 0x1p62 ? static_cast<Index>(a.real) : kUnknown);
  if (kind < Kind::Int) return integer(combine_sizes(kind, a.integer, b.integer));
  return {kUnknown, combine_reals(kind, a.real, kind < Kind::RealAdd ? 0 : b.real)};
}

}  // namespace

Index combine_sizes(Kind kind, Index a, Index b) {
  if (a == kUnknown || b == kUnknown) return kUnknown;
  Index result;
  switch (kind) {
    case Kind::Add:
      return __builtin_add_overflow(a, b, &result) ? kUnknown : result;
    case Kind::Mul:
      return __builtin_mul_overflow(a, b, &result) ? kUnknown : result;
    case Kind::Div:
      return b == 0 ? kUnknown : a / b - (a % b != 0 && (a < 0) != (b < 0));
    default:
      return kind == Kind::Min ? std::min(a, b) : std::max(a, b);
  }
}

std::vector<ExpressionValue> evaluate(std::span<const Expression> expressions,
                                      std::span<const Index> symbols) {
  std::vector<ExpressionValue> values;
  values.reserve(expressions.size());
  for (const Expression& expression : expressions) values.push_back(value_of(expression, values, symbols));
  return values;
}

}  // namespace bigru
