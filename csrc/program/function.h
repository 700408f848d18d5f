// The elementwise functions, in the order of FUNCTIONS in bigru_rt/_backends/native/program.py.
#pragma once

namespace bigru {

// clang-format off
enum class Function {
  Copy, Neg, Abs, Exp, Expm1, Log, Log1p, Sqrt, Tanh, Sigmoid, Relu, Erf, Sin, Cos, Floor, Trunc, Round, Log2, Lgamma,
  Add, Sub, Mul, Div, Pow, Min, Max, Eq, Ne, Lt, Le, Fmod, Atan2,
  Where,
};
// clang-format on

}  // namespace bigru
