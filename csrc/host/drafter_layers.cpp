// What the blocks of EAGLE-3 and DFlash2 add to the plain block of layers.cpp.
#include "matmul.h"

// All tensors are dense.
struct Join {
  Norm norms[2];
  Tensor inputs[2], out;
  Int num_tokens, size;
};

// EAGLE-3's first block attends over a token's embedding and the state before it, side by side.
extern "C" void join(const Join& a) {
  for (Int i = 0; i < 2 * a.num_tokens; ++i) {
    const Norm& norm = a.norms[i % 2];
    const Tensor x = a.inputs[i % 2] + i / 2 * a.size, out = a.out + i * a.size;
    const float scale = inverse_rms(x, a.size, norm.epsilon);
    for (Int c = 0; c < a.size; c += kLanes) {
      out.store(c, x.load(c, a.size - c) * scale * norm.weight.load(c, a.size - c), a.size - c);
    }
  }
}

// DFlash2 convolves the input and the output of attention and of the MLP over a request's rows. A
// tap's weight is a constant for each channel, plus a term for each group that the input decides.
struct Convolution {
  Norm norm;
  Matrix projection;  // to [side, tap, group]
  Tensor constants;   // [side, tap, channel]
  Int num_taps, group_size, rows_per_request;
};

// All threads of a team call each method, which ends in a barrier.
struct Convolved {
  Convolution attention, mlp;
  Matrix o_proj, gate_up_proj, down_proj;
  Int num_tokens;
  Tensor residual;  // the stream, which gains attention's output
  Tensor inner;     // the input of attention, and in the end the MLP's output
  Tensor raw, terms, attended, activated;  // working space

  Int size() const { return o_proj.num_outputs; }

  void enter(const Convolution& conv) const {
#pragma omp for
    for (Int row = 0; row < num_tokens; ++row) {
      const Tensor x = residual + row * size();
      const float scale = inverse_rms(x, size(), conv.norm.epsilon);
      for (Int c = 0, left = size(); left > 0; c += kLanes, left -= kLanes) {
        raw.store(row * size() + c, x.load(c, left) * scale * conv.norm.weight.load(c, left), left);
      }
    }
    multiply(conv.projection, raw, terms);
    convolve(conv, 0, inner, {});
  }

  void multiply(const Matrix& matrix, Tensor x, Tensor out) const {
    Matmul{matrix, x, matrix.num_inputs, num_tokens, out}.run();
#pragma omp barrier
  }

  void convolve(const Convolution& conv, Int side, Tensor out, Tensor addend) const {
    const Int num_groups = size() / conv.group_size;
#pragma omp for
    for (Int row = 0; row < num_tokens; ++row) {
      const Int num_taps = std::min(conv.num_taps, row % conv.rows_per_request + 1);
      const Tensor own_terms = terms + row * conv.projection.num_outputs;
      for (Int group = 0; group < num_groups; ++group) {
        for (Int left = conv.group_size; left > 0; left -= kLanes) {
          const Int c = (group + 1) * conv.group_size - left;
          Floats sum = addend ? addend.load(row * size() + c, left) : Floats{};
          for (Int back = 0; back < num_taps; ++back) {
            const Int tap = side * conv.num_taps + back;
            const Floats weight = conv.constants.load(tap * size() + c, left) +
                                  own_terms.value(tap * num_groups + group);
            sum += weight * raw.load((row - back) * size() + c, left);
          }
          out.store(row * size() + c, sum, left);
        }
      }
    }
  }
};

extern "C" void convolve_before(const Convolved& a) {
#pragma omp parallel
  a.enter(a.attention);
}

extern "C" void convolve_after(const Convolved& a) {
#pragma omp parallel
  {
    a.multiply(a.o_proj, a.attended, a.raw);
    a.convolve(a.attention, 1, a.residual, a.residual);
    a.enter(a.mlp);
    a.multiply(a.gate_up_proj, a.inner, a.activated);
    a.multiply(a.down_proj, a.activated, a.raw);
    a.convolve(a.mlp, 1, a.inner, {});
  }
}
