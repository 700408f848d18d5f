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

double tolerance_of(Format format) {
  return format == Format::Float32 ? 1e-5 : format == Format::Bfloat16 ? 0.01 : 0.03;
}

std::vector<Format> formats_of(const Kernels& kernels) {
  std::vector<Format> formats{Format::Float32, Format::Bfloat16, Format::Int8, Format::Bfloat16Dot};
  if (kernels.has_bfloat16_pairs) formats.push_back(Format::Bfloat16Pairs);
  return formats;
}

void test_products(const Kernels& kernels, Format format, Index count, Index width, Index depth) {
  const double tolerance = tolerance_of(format);
  const Floats input = noise(4 * width * depth, 1 / std::sqrt(depth + 9.0f)),
               recurrent = noise(4 * width * width, 0.3f), bias = noise(4 * width);
  const Floats x = noise(count * depth), hidden = noise(count * width), memory = noise(count * width),
               gates = noise(count * 4 * width);
  Floats out(count * width), memory_out(count * width);
  std::vector<ProductRow> rows;
  for (Index i = 0; i < count; ++i) {
    const Index at = i * width;
    rows.push_back({&x[i * depth], &hidden[at], &gates[4 * at], &out[at], &memory[at], &memory_out[at]});
  }
  Storage<char> scratch(scratch_bytes(width + depth));
  const auto patch = [&](Index first, Index last) {
    return Patch{rows.data(), count, first, last, count % 2 == 0, scratch.data()};
  };
  const auto given = [&](Index i, Index gate) {
    const Index row = gate * width + i % width;
    return rows[i / width].addend[row] + dot(&input[row * depth], rows[i / width].x, depth);
  };
  const auto mine = [&](Index i, Index gate) {
    const Index row = gate * width + i % width;
    return bias[row] + dot(&recurrent[row * width], rows[i / width].hidden, width);
  };

  const Packed layer(kernels, {width, depth}, format, input.data());
  kernels.linear(layer.matrix(), Function::Tanh, patch(0, layer.matrix().panels));
  check_close(out, tolerance, "linear", [&](Index i) { return std::tanh(given(i, 0)); });

  for (Cell cell : {Cell::Gru, Cell::Lstm, Cell::Tanh, Cell::Relu}) {
    const Packed own(kernels, {width, width, gate_count(cell)}, format, recurrent.data());
    const Packed fed(kernels, {width, depth, gate_count(cell)}, format, input.data());
    // In two parts, so that the second begins within a panel.
    kernels.step({cell, &own.matrix(), &fed.matrix(), bias.data()}, patch(0, 1));
    if (const Index blocks = ceil_div(width, kernels.lanes); blocks > 1)
      kernels.step({cell, &own.matrix(), &fed.matrix(), bias.data()}, patch(1, blocks));
    check_close(out, tolerance, "a recurrent step", [&](Index i) {
      const auto sum = [&](Index gate) { return given(i, gate) + mine(i, gate); };
      if (cell == Cell::Tanh) return std::tanh(sum(0));
      if (cell == Cell::Relu) return std::max(sum(0), 0.0);
      if (cell == Cell::Lstm)
        return logistic(sum(3)) *
               std::tanh(logistic(sum(1)) * memory[i] + logistic(sum(0)) * std::tanh(sum(2)));
      const double fresh = std::tanh(given(i, 2) + logistic(sum(0)) * mine(i, 2));
      return fresh + logistic(sum(1)) * (hidden[i] - fresh);
    });
  }
}

// Successive steps in one call must have the bits of single steps, whatever panels those know ahead.
void test_sequence(const Kernels& kernels, Cell cell, Index width) {
  constexpr Index kSteps = 4;
  const int gates = gate_count(cell);
  const Floats weight = noise(gates * width * width, 0.1f), bias = noise(gates * width);
  const Packed packed(kernels, {width, width, gates}, Format::Float32, weight.data());
  const RecurrentLayer layer{cell, &packed.matrix(), nullptr, bias.data()};
  const Index blocks = ceil_div(width, kernels.lanes);
  Storage<char> scratch(scratch_bytes(width));
  const Index panels = packed.matrix().panels;
  Storage<float> known(3 * panels * kernels.lanes);
  Storage<bool> is_known(panels);
  Floats together = noise((kSteps + 1) * 2 * width), apart = together;
  const auto row = [&](Floats& states, Index t) {
    float* state = &states[2 * t * width];
    return ProductRow{nullptr, state, bias.data(), state + 2 * width, state + width, state + 3 * width};
  };
  std::vector<ProductRow> rows;
  for (Index t = 0; t < kSteps; ++t) {
    rows.push_back(row(together, t));
    const ProductRow single = row(apart, t);
    std::fill_n(is_known.data(), panels, false);
    for (Index panel = 0; t > 0 && panel < panels; panel += t) {
      kernels.multiply_state(
          layer, {&single, 1, panel, panel + 1, false, scratch.data(), &known[3 * panel * kernels.lanes]});
      is_known[panel] = true;
    }
    kernels.step(layer,
                 {&single, 1, 0, blocks, false, scratch.data(), nullptr, 0, known.data(), is_known.data()});
  }
  kernels.steps(layer, {rows.data(), kSteps, 0, blocks, width % 2 == 1, scratch.data()});
  check(together == apart, "a sequence " + std::to_string(width) + " wide");
}

// Windows of three taps, two positions apart, over a signal; each two of them give one result.
void test_convolution(const Kernels& kernels, Format format, Index results, Index channels, bool depthwise) {
  constexpr Index kTaps = 3;
  const Index inputs = depthwise ? 1 : channels, depth = kTaps * inputs;
  const Floats signal = noise((2 * results + 4) * channels), bias = noise(channels),
               weight = noise(channels * depth, 1 / std::sqrt(depth + 9.0f));
  Floats out(results * channels);
  std::vector<Index> offsets;
  for (Index k = 0; k < depth; ++k) offsets.push_back(k / inputs * 2 * channels + k % inputs);
  std::vector<ProductRow> rows;
  for (Index i = 0; i < results; ++i)
    rows.push_back({&signal[2 * i * channels], nullptr, nullptr, &out[i * channels]});
  const Index corners[] = {0, channels};
  const Span everything{0, depth};
  const Packed packed(kernels, {channels, depth}, format, weight.data());
  Storage<char> scratch(scratch_bytes(depth));
  const auto convolve = depthwise ? kernels.convolve_depthwise : kernels.convolve;
  convolve({&packed.matrix(), offsets.data(), inputs, inputs, bias.data(), Function::Tanh, 1, 2, corners,
            &everything},
           {rows.data(), results, 0, packed.matrix().panels, false, scratch.data()});
  check_close(out, tolerance_of(format), "a convolution", [&](Index i) {
    const Index filter = i % channels;
    double sums[2] = {};
    for (Index j = 0; j < 2; ++j)
      for (Index k = 0; k < depth; ++k)
        sums[j] += weight[filter * depth + k] *
                   rows[i / channels].x[corners[j] + offsets[k] + (depthwise ? filter : 0)];
    return std::tanh(std::max(sums[0], sums[1]) + bias[filter]);
  });
}

// An image of three by `width` windows, so that quads overhang it.
void test_quads(const Kernels& kernels, Index width, Index channels) {
  constexpr Index kHeight = 3;
  const Index depth = 9 * channels, line = (width + 2) * channels;
  const Floats image = noise((kHeight + 2) * line), bias = noise(channels),
               weight = noise(channels * depth, 1 / std::sqrt(depth + 9.0f));
  Floats out(kHeight * width * channels);
  std::vector<Index> offsets;
  for (Index k = 0; k < depth; ++k) offsets.push_back(k / (3 * channels) * line + k % (3 * channels));
  std::vector<Quad> quads;
  for (Index y = 0; y < kHeight; y += 2)
    for (Index x = 0; x < width; x += 2)
      quads.push_back({&image[y * line + x * channels], &out[(y * width + x) * channels], width * channels,
                       channels, std::min<Index>(2, kHeight - y), std::min<Index>(2, width - x)});
  const Packed packed(kernels, {channels, depth}, Format::Float32, weight.data());
  Storage<char> scratch(winograd_bytes(channels, std::ssize(quads)));
  const Filter filter{
      &packed.matrix(), offsets.data(), 3 * channels, channels, bias.data(), Function::Copy, 1, 1,
      nullptr,          nullptr};
  const QuadPatch patch{quads.data(), std::ssize(quads), {0, packed.matrix().panels}, scratch.data()};
  check(!kernels.convolve_quads(filter, patch), "finite quads");
  check_close(out, 1e-5, "a convolution in quads", [&](Index i) {
    const Index window = i / channels, corner = window / width * line + window % width * channels;
    double sum = bias[i % channels];
    for (Index k = 0; k < depth; ++k) sum += weight[i % channels * depth + k] * image[corner + offsets[k]];
    return sum;
  });
}

// Whichever way it is computed, a bfloat16 dot product is that of the rounded numbers.
void test_bfloat16_dot(const Kernels& kernels, Format format, Index count) {
  constexpr Index kWidth = 53, kDepth = 77;
  Floats weight = noise(kWidth * kDepth), x = noise(count * kDepth), out(count * kWidth);
  const Floats zeros(kWidth);
  const Packed layer(kernels, {kWidth, kDepth}, format, weight.data());
  std::vector<ProductRow> rows;
  for (Index i = 0; i < count; ++i) rows.push_back({&x[i * kDepth], nullptr, zeros.data(), &out[i * kWidth]});
  Storage<char> scratch(scratch_bytes(kDepth));
  kernels.linear(layer.matrix(), Function::Copy,
                 {rows.data(), count, 0, layer.matrix().panels, false, scratch.data()});
  for (Floats* values : {&weight, &x}) std::ranges::transform(*values, values->begin(), round_to_bfloat16);
  check_close(out, 1e-5, "bfloat16 dot products",
              [&](Index i) { return dot(&weight[i % kWidth * kDepth], &x[i / kWidth * kDepth], kDepth); });
}

void test_vectors(const Kernels& kernels, Index n) {
  const Floats a = noise(n, 4), c = noise(n), rows = noise(3 * n), mix = noise(3);
  Floats out(n), b = noise(n), special = noise(n, 120);
  special[0] = NAN, special[n / 2] = INFINITY, special[n / 3] = -INFINITY;
  for (Floats x : {a, special}) {
    const auto unary = [&](Function function, const char* name, double (*reference)(double)) {
      const Block operands[] = {{out.data(), 0, 1}, {x.data(), 0, 1}};
      kernels.map(function, 1, n, operands);
      check_close(out, 4e-7, name, [&](Index i) { return reference(x[i]); });
    };
    unary(Function::Exp, "exp", std::exp);
    unary(Function::Tanh, "tanh", std::tanh);
    unary(Function::Sigmoid, "sigmoid", logistic);
    unary(Function::Relu, "relu", [](double v) { return v < 0 ? 0 : v; });
  }
  const Block operands[] = {{out.data(), 0, 1}, {b.data(), 0, 1}, {special.data(), 0, 1}};
  kernels.map(Function::Max, 1, n, operands);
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
void test_screen(const Kernels& kernels, Format format) {
  constexpr Index kWidth = 2003, kDepth = 67;
  Floats weight = noise(kWidth * kDepth), x = noise(kDepth), dense(kWidth), bounds(kWidth), exact(kWidth);
  const Floats zeros(kWidth);
  // The worst case: this row's rounding errors all have the sign of x, whose values are alike in size.
  for (Index k = 0; k < kDepth; ++k) {
    x[k] = k ? std::copysign(1.0f, x[k]) : 0;
    weight[k] = k ? 0.049f * x[k] : 12.7f;
  }
  const auto screen = Screen::of(kernels, weight.data(), kWidth, kDepth, format);
  const Matrix& layer = screen->dense();
  Storage<char> scratch(scratch_bytes(kDepth));
  std::vector<std::int32_t> ids(kWidth);
  std::iota(ids.begin(), ids.end(), 0);
  for (const Floats& input : {x, noise(kDepth), noise(kDepth, 1e-25f)}) {
    ProductRow row{input.data(), nullptr, zeros.data(), dense.data()};
    const Patch patch{&row, 1, 0, layer.panels, false, scratch.data()};
    kernels.linear(layer, Function::Copy, patch);
    check_close(dense, tolerance_of(format) * 3, "a row-major layer",
                [&](Index i) { return dot(&weight[i * kDepth], input.data(), kDepth); });
    kernels.rescore(layer, input.data(), ids.data(), kWidth, exact.data());
    check(exact == dense, "rescoring gives the dense layer's bits");
    row.out = bounds.data();
    for (int planes : {1, 2}) {
      kernels.upper_bounds(screen->bounds(), planes, patch);
      check(std::ranges::equal(bounds, dense, std::greater_equal{}), "the bounds hold");
    }
  }
}

}  // namespace

void test_kernels(const Kernels& kernels) {
  for (Format format : formats_of(kernels)) {
    for (Index count : {1, 2, 3, 4, 5, 6, 7, 8, 19}) test_products(kernels, format, count, 21, 13);
    test_products(kernels, format, 11, 5, 1403);
    for (Index width : {1, 32, 37, 53, 101})
      test_products(kernels, format, 1 + width % 2 * (width < 40), width, 6);
    for (Index results : {1, 7, 32}) {
      for (Index channels : {1, 21, 67}) {
        test_convolution(kernels, format, results, channels, false);
        if (format != Format::Float32) continue;
        test_convolution(kernels, format, results, channels, true);
        test_quads(kernels, 2 * results - 1, channels);
      }
      if (format >= Format::Bfloat16Dot) test_bfloat16_dot(kernels, format, results);
    }
  }
  for (Cell cell : {Cell::Gru, Cell::Lstm})
    for (Index width : {13, 131, 150}) test_sequence(kernels, cell, width);
  for (Index n : {1, 3, 8, 17, 67, 261}) test_vectors(kernels, n);
  for (Format format : {Format::Float32, Format::Bfloat16}) test_screen(kernels, format);
}

}  // namespace bigru::selftest
