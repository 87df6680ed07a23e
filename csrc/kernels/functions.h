// The functions that gates and elementwise steps apply.

KVFOLD_INLINE F silu(F x) { return x * sigmoid(x); }

// x (1 + tanh(z)) / 2 is x sigmoid(2 z), where z = sqrt(2 / pi) (x + 0.044715 x^3).
KVFOLD_INLINE F gelu(F x) {
  constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return x * sigmoid(x * fma(x * x, splat(kSlope * 0.044715f), splat(kSlope)));
}

// x Phi(x) is max(x, 0) - |x| Phi(-|x|). The series is a minimax fit of log2 Phi(-|x|), good to 2e-7 in the result.
KVFOLD_INLINE F gelu_erf(F x) {
  constexpr float kSeries[] = {-1,           -1.1511338f, -0.45897102f, -0.05315613f, 7.9223556e-3f, -7.2288536e-4f,
                               2.7980887e-5f};
  const F size = min(splat(9), abs(x));
  F power = splat(kSeries[6]);
  KVFOLD_UNROLL
  for (int term = 5; term >= 0; --term) power = fma(power, size, splat(kSeries[term]));
  return fma(size, -exp2(power), max(F{}, x));
}

KVFOLD_INLINE F apply(Function function, F x) {
  switch (function) {
    case Function::Sigmoid:
      return sigmoid(x);
    case Function::Silu:
      return silu(x);
    case Function::Gelu:
      return gelu(x);
    case Function::Tanh:
      return tanh(x);
    case Function::GeluErf:
      return gelu_erf(x);
    case Function::Identity:
      break;
  }
  return x;
}

KVFOLD_INLINE F apply(const Activation& activation, F gate, F up) {
  if (activation.kind == Activation::Silu) [[likely]]
    return silu(gate) * up;
  if (activation.kind == Activation::Gelu) return gelu(gate) * up;
  gate = min(splat(activation.limit), gate);
  return gate * sigmoid(1.702f * gate) * (clamp(up, -activation.limit, activation.limit) + 1);
}
