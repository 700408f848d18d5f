// Compiled once for each instruction set, with BIGRU_ISA set to its name.
#include "cpu/kernels/convolution.h"
#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/fourier.h"
#include "cpu/kernels/recurrent.h"
#include "cpu/kernels/screening.h"
#include "cpu/kernels/winograd.h"

#define BIGRU_QUOTE_TOKEN(name) #name
#define BIGRU_QUOTE(name) BIGRU_QUOTE_TOKEN(name)

namespace bigru::tables {

extern const Kernels BIGRU_ISA;
constinit const Kernels BIGRU_ISA = {
    .name = BIGRU_QUOTE(BIGRU_ISA),
    .lanes = kLanes,
    .int8_offset = kInt8Offset,
    .int8_groups = kTurnGroups,
    .has_bfloat16_pairs = kHasBfloat16Pairs,
    .linear = linear,
    .multiply = multiply,
    .multiply_state = multiply_state,
    .step = step,
    .steps = steps,
    .convolve = convolve,
    .convolve_depthwise = convolve_depthwise,
    .convolve_quads = convolve_quads,
    .upper_bounds = upper_bounds,
    .rescore = rescore,
    .map = map,
    .extremes = extremes,
    .sum = sum,
    .column_sums = column_sums,
    .dot = dot,
    .mix_rows = mix_rows,
    .energy = energy,
    .factored_energy = factored_energy,
    .softmax = softmax,
    .layer_norm = layer_norm,
    .fourier_pass = fourier_pass,
    .interleave = interleave,
    .range = range,
    .exponentiate = exponentiate,
    .group_maxima = group_maxima,
    .mass = mass,
    .collect = collect,
    .filter = filter,
};

}  // namespace bigru::tables
