// Matrix products in which each row has picked its own matrix, an expert.
//
// Experts are most of a model, so they are read where vLLM loaded them and not packed into a copy.
// A row's sums run in one fixed order, whatever the other rows and the thread count.
#include <array>
#include <numeric>

#include "simd.h"

struct ByExpert {
  Tensor weights;  // dense [expert][output][input]
  Tensor biases;   // dense [expert][output], or null
  Int num_experts, num_outputs, num_inputs;
  Tensor experts;  // for each choice; negative: none
  Int num_choices, choices_per_row;
  Tensor x;    // dense [row][input]; fp32, or bf16 if the weights are
  Tensor out;  // dense fp32 [choice][output]; a choice of no expert is not written
};

namespace {

constexpr Int kColumns = 4;                 // outputs of a tile
constexpr Int kRows = kLanes / kColumns;    // so that one transposition totals all of its sums
constexpr Int kTaskColumns = 16 * kColumns;

// Lane `r * kColumns + c` is the dot product of `rows[r]` and `columns[c]`.
template <Dtype kInput, Dtype kWeight, Int kCount>
Floats multiply_tile(char* const* rows, char* const* columns, Int size) {
  constexpr Int kItem = kWeight & 15;
  const Int next_tile = kColumns * size * kItem;
  Floats sums[kLanes] = {};
  Int i = 0;
#if defined(__AVX512BF16__)
  for (; kInput == kBf16 && i + 2 * kLanes <= size; i += 2 * kLanes) {
    UNROLL for (Int c = 0; c < kColumns; ++c) {
      __builtin_prefetch(columns[c] + kItem * i + next_tile, 0, 2);
      const __m512bh w = read<__m512bh>(columns[c] + kItem * i);
      UNROLL for (Int r = 0; r < kCount; ++r) {
        Floats& sum = sums[r * kColumns + c];
        sum = _mm512_dpbf16_ps(sum, w, read<__m512bh>(rows[r] + kItem * i));
      }
    }
  }
#endif
  const auto add = [&](Int count) __attribute__((always_inline)) {
    UNROLL for (Int c = 0; c < kColumns; ++c) {
      __builtin_prefetch(columns[c] + kItem * i + next_tile, 0, 2);
      const Floats w = Tensor{columns[c], kWeight}.load(i, count);
      UNROLL for (Int r = 0; r < kCount; ++r) {
        sums[r * kColumns + c] += w * Tensor{rows[r], kInput}.load(i, count);
      }
    }
  };
  for (; i + kLanes <= size; i += kLanes) add(kLanes);
  if (i < size) add(size - i);
  transpose(sums);
  UNROLL for (Int lane = 1; lane < kLanes; ++lane) sums[0] += sums[lane];
  return sums[0];
}

template <Dtype kInput, Dtype kWeight, Int... kIndex>
constexpr auto tile_table(std::integer_sequence<Int, kIndex...>) {
  return std::array{multiply_tile<kInput, kWeight, kIndex + 1>...};
}

auto tiles_for(Dtype input, Dtype weight) {
  constexpr auto counts = std::make_integer_sequence<Int, kRows>();
  if (input == kBf16) return tile_table<kBf16, kBf16>(counts);
  if (weight == kBf16) return tile_table<kFp32, kBf16>(counts);
  return weight == kFp16 ? tile_table<kFp32, kFp16>(counts) : tile_table<kFp32, kFp32>(counts);
}

// Up to `kTaskColumns` outputs, from `first` on, for the choices of one expert.
void multiply(const ByExpert& a, Int expert, const Int* choices, Int num_choices, Int first) {
  const auto tiles = tiles_for(a.x.dtype, a.weights.dtype);
  const Int last = std::min(first + kTaskColumns, a.num_outputs), base = expert * a.num_outputs;
  for (Int column = first; column < last; column += kColumns) {
    const Int width = std::min(kColumns, last - column);
    char *rows[kRows], *columns[kColumns];
    for (Int c = 0; c < kColumns; ++c) {
      columns[c] = (a.weights + (base + column + std::min(c, width - 1)) * a.num_inputs).data;
    }
    const Floats bias = a.biases ? a.biases.load(base + column, width) : Floats{};
    for (Int start = 0; start < num_choices; start += kRows) {
      const Int count = std::min(kRows, num_choices - start);
      for (Int r = 0; r < count; ++r) {
        rows[r] = (a.x + choices[start + r] / a.choices_per_row * a.num_inputs).data;
      }
      const Floats sums = tiles[count - 1](rows, columns, a.num_inputs);
      for (Int r = 0; r < count; ++r) {
        float* out = a.out.floats() + choices[start + r] * a.num_outputs + column;
        for (Int c = 0; c < width; ++c) out[c] = sums[r * kColumns + c] + bias[c];
      }
    }
  }
}

}  // namespace

extern "C" void multiply_by_expert(const ByExpert& a) {
  std::vector<Int> starts(a.num_experts + 1), choices(a.num_choices), chosen;
  for (Int i = 0; i < a.num_choices; ++i) {
    if (a.experts[i] >= 0 && !starts[a.experts[i]]++) chosen.push_back(a.experts[i]);
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());  // ends, until they are filled
  for (Int i = 0; i < a.num_choices; ++i) {
    if (a.experts[i] >= 0) choices[--starts[a.experts[i]]] = i;
  }
  const Int tasks_each = ceil_div(a.num_outputs, kTaskColumns);
#pragma omp parallel for schedule(dynamic)
  for (Int task = 0; task < Int(chosen.size()) * tasks_each; ++task) {
    const Int expert = chosen[task / tasks_each], count = starts[expert + 1] - starts[expert];
    multiply(a, expert, &choices[starts[expert]], count, task % tasks_each * kTaskColumns);
  }
}
