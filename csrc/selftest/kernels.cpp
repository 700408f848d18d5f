// Each kernel against float64. Arrays have no padding, so AddressSanitizer sees any overrun of a tail.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/screen.h"
#include "selftest/selftest.h"

namespace bigru::selftest {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double dot(const float* a, const float* b, Index n) {
  return std::inner_product(a, a + n, b, 0.0, std::plus{}, [](double x, double y) { return x * y; });
}

template <class Reference>
void check_close(const Floats& got, double tolerance, const char* what, Reference reference) {
  bool close = true;
  for (Index i = 0; i < std::ssize(got); ++i) {
    const double wanted = reference(i);
    close &= std::isnan(wanted)
                 ? std::isnan(got[i])
                 : got[i] == float(wanted) || std::abs(got[i] - wanted) <= tolerance * (1 + std::abs(wanted));
  }
  check(close, std::string(what) + " on " + std::to_string(got.size()) + " values");
}

void test_products(const Kernels& kernels, Format format, Index count, Index width, Index depth) {
  const double tolerance = format == Format::Float32 ? 1e-5 : format == Format::Bfloat16 ? 0.01 : 0.03;
  const Floats input = noise(3 * width * depth, 1 / std::sqrt(depth + 9.0f)),
               recurrent = noise(3 * width * width, 0.3f), bias = noise(3 * width);
  const Floats x = noise(count * depth), hidden = noise(count * width), gates = noise(count * 3 * width);
  Floats out(count * width);
  std::vector<ProductRow> lines;
  for (Index i = 0; i < count; ++i)
    lines.push_back({&x[i * depth], &hidden[i * width], &gates[i * 3 * width], &out[i * width]});
  Storage<char> scratch(scratch_bytes(std::max(width, depth)));
  const auto all_of = [&](const Matrix& m) {
    return Patch{lines.data(), count, 0, m.panels, count % 2 == 0, scratch.data()};
  };
  const auto given = [&](Index i, Index gate) {
    const Index row = gate * width + i % width;
    return lines[i / width].addend[row] + dot(&input[row * depth], lines[i / width].x, depth);
  };

  const Packed layer(kernels, input.data(), width, depth, Packed::Kind::Linear, format);
  kernels.linear(layer.matrix(), Function::Tanh, all_of(layer.matrix()));
  check_close(out, tolerance, "linear", [&](Index i) { return std::tanh(given(i, 0)); });

  const Packed own(kernels, recurrent.data(), width, width, Packed::Kind::Gates, format);
  const Packed fed(kernels, input.data(), width, depth, Packed::Kind::Gates, format);
  kernels.gru(own.matrix(), &fed.matrix(), bias.data(), all_of(own.matrix()));
  check_close(out, tolerance, "gru", [&](Index i) {
    const auto mine = [&](Index gate) {
      const Index row = gate * width + i % width;
      return bias[row] + dot(&recurrent[row * width], lines[i / width].hidden, width);
    };
    const double fresh = std::tanh(given(i, 2) + logistic(given(i, 0) + mine(0)) * mine(2));
    return fresh + logistic(given(i, 1) + mine(1)) * (hidden[i] - fresh);
  });
}

void test_lines(const Kernels& kernels, Index n) {
  const Floats a = noise(n, 4), b = noise(n), c = noise(n), rows = noise(3 * n), mix = noise(3);
  Floats out(n), special = noise(n, 120);
  special[0] = NAN, special[n / 2] = INFINITY, special[n / 3] = -INFINITY;
  for (const Floats& x : {a, special}) {
    const auto unary = [&](Function function, const char* name, double (*reference)(double)) {
      kernels.map(function, x.data(), nullptr, nullptr, n, out.data());
      check_close(out, 4e-7, name, [&](Index i) { return reference(x[i]); });
    };
    unary(Function::Exp, "exp", std::exp);
    unary(Function::Tanh, "tanh", std::tanh);
    unary(Function::Sigmoid, "sigmoid", logistic);
    unary(Function::Relu, "relu", [](double v) { return v < 0 ? 0 : v; });
  }
  kernels.map(Function::Max, b.data(), special.data(), nullptr, n, out.data());
  check_close(out, 0, "max", [&](Index i) { return b[i] > special[i] ? b[i] : special[i]; });

  const double sum = std::accumulate(a.begin(), a.end(), 0.0), mean = sum / n;
  double mass = 0, squares = 0, energy = 0;
  for (Index i = 0; i < n; ++i) {
    mass += std::exp(double{a[i]});
    squares += (a[i] - mean) * (a[i] - mean);
    energy += std::tanh(double{a[i]} + b[i]) * c[i];
  }
  const auto exp_of_twice = [](Floats x) {
    for (float& value : x) value = std::exp(2 * value);
    return x;
  };
  const double totals[] = {sum, dot(a.data(), b.data(), n), energy, energy};
  check_close({kernels.sum(a.data(), n), kernels.dot(a.data(), b.data(), n),
               kernels.energy(a.data(), b.data(), c.data(), n),
               kernels.factored_energy(exp_of_twice(a).data(), exp_of_twice(b).data(), c.data(), n)},
              1e-5, "sum, dot and energy", [&](Index i) { return totals[i]; });
  for (bool log : {false, true}) {
    kernels.softmax(a.data(), n, log, out.data());
    check_close(out, 1e-6, "softmax",
                [&](Index i) { return log ? a[i] - std::log(mass) : std::exp(a[i]) / mass; });
  }
  kernels.layer_norm(a.data(), n, 0.01f, out.data());
  check_close(out, 1e-5, "layer_norm",
              [&](Index i) { return (a[i] - mean) / std::sqrt(squares / n + 0.01); });
  kernels.mix_rows(mix.data(), rows.data(), n, 3, n, out.data());
  check_close(out, 1e-6, "mix_rows",
              [&](Index i) { return mix[0] * rows[i] + mix[1] * rows[n + i] + mix[2] * rows[2 * n + i]; });
}

// The two facts that exact screening rests on.
void test_screen(const Kernels& kernels) {
  constexpr Index kWidth = 2003, kDepth = 67;
  Floats weight = noise(kWidth * kDepth), x = noise(kDepth), dense(kWidth), bounds(kWidth), exact(kWidth);
  const Floats zeros(kWidth);
  // The worst case: this row's rounding errors all have the sign of x, whose values are alike in size.
  for (Index k = 0; k < kDepth; ++k) {
    x[k] = k ? std::copysign(1.0f, x[k]) : 0;
    weight[k] = k ? 0.049f * x[k] : 12.7f;
  }
  const Packed layer(kernels, weight.data(), kWidth, kDepth, Packed::Kind::Linear, Format::Float32);
  const auto screen = Screen::of(kernels, weight.data(), kWidth, kDepth, Format::Float32);
  Storage<char> scratch(scratch_bytes(kDepth));
  std::vector<std::int32_t> ids(kWidth);
  std::iota(ids.begin(), ids.end(), 0);
  for (const Floats& input : {x, noise(kDepth), noise(kDepth, 1e-25f)}) {
    ProductRow line{input.data(), nullptr, zeros.data(), dense.data()};
    const Patch patch{&line, 1, 0, layer.matrix().panels, false, scratch.data()};
    kernels.linear(layer.matrix(), Function::Copy, patch);
    kernels.rescore(weight.data(), kDepth, input.data(), ids.data(), kWidth, exact.data());
    check(exact == dense, "rescoring gives the dense layer's bits");
    line.out = bounds.data();
    for (int planes : {1, 2}) {
      kernels.upper_bounds(screen->bounds(), planes, patch);
      check(std::ranges::equal(bounds, dense, std::greater_equal{}), "the bounds hold");
    }
  }
}

}  // namespace

void test_kernels(const Kernels& kernels) {
  for (Format format : {Format::Float32, Format::Bfloat16, Format::Int8}) {
    for (Index count : {1, 2, 3, 4, 5, 6, 7, 8, 19}) test_products(kernels, format, count, 21, 13);
    test_products(kernels, format, 11, 5, 1403);
    for (Index width : {1, 32, 37, 53, 101})
      test_products(kernels, format, 1 + width % 2 * (width < 40), width, 6);
  }
  for (Index n : {1, 3, 8, 17, 67, 261}) test_lines(kernels, n);
  test_screen(kernels);
}

}  // namespace bigru::selftest
