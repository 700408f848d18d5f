// What model files call each operation and function: the names in `bigru_rt/_backends/native/program.py`.
#pragma once

#include <string_view>
#include <utility>

#include "program/program.h"

namespace bigru::capi {

// Host calls are left out, since a file holds no code.
constexpr std::pair<std::string_view, Op> kOpNames[] = {
    {"expose", Op::Expose},
    {"check", Op::Check},
    {"guard", Op::Guard},
    {"bind", Op::Bind},
    {"size", Op::Size},
    {"iota", Op::Iota},
    {"map", Op::Map},
    {"gather", Op::Gather},
    {"scatter", Op::Scatter},
    {"reduce", Op::Reduce},
    {"cumulative", Op::Cumulative},
    {"softmax", Op::Softmax},
    {"layer_norm", Op::LayerNorm},
    {"matmul", Op::Matmul},
    {"energy", Op::Energy},
    {"loop", Op::Loop},
    {"load", Op::Load},
    {"store", Op::Store},
    {"topk", Op::TopK},
    {"fft", Op::Fft},
    {"uniform", Op::Uniform},
    {"linear", Op::Linear},
    {"top_linear", Op::TopLinear},
    {"recurrent_step", Op::RecurrentStep},
    {"recurrent_sequence", Op::RecurrentSequence},
    {"convolution", Op::Convolution},
};

constexpr std::pair<std::string_view, Function> kFunctionNames[] = {
    {"none", Function::Copy},       {"neg", Function::Neg},     {"abs", Function::Abs},
    {"exp", Function::Exp},         {"expm1", Function::Expm1}, {"log", Function::Log},
    {"log1p", Function::Log1p},     {"sqrt", Function::Sqrt},   {"tanh", Function::Tanh},
    {"sigmoid", Function::Sigmoid}, {"relu", Function::Relu},   {"erf", Function::Erf},
    {"sin", Function::Sin},         {"cos", Function::Cos},     {"floor", Function::Floor},
    {"trunc", Function::Trunc},     {"round", Function::Round}, {"log2", Function::Log2},
    {"lgamma", Function::Lgamma},   {"add", Function::Add},     {"sub", Function::Sub},
    {"mul", Function::Mul},         {"div", Function::Div},     {"pow", Function::Pow},
    {"min", Function::Min},         {"max", Function::Max},     {"eq", Function::Eq},
    {"ne", Function::Ne},           {"lt", Function::Lt},       {"le", Function::Le},
    {"fmod", Function::Fmod},       {"atan2", Function::Atan2}, {"where", Function::Where},
};

}  // namespace bigru::capi
