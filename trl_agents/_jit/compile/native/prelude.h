// What the code of every segment starts with.
#include <torch/csrc/inductor/cpp_prefix.h>

#include <ATen/cpu/vec/vec.h>

using Routine = void (*)(const int64_t*);

// tanh(x) / x as a ratio of polynomials in x squared: a minimax fit, to 7e-9 for |x| up to 8. It is
// within a few units of the last place, like the library's, in a fraction of its time.
template <class T, class Clamp, class MultiplyAdd>
C10_ALWAYS_INLINE T rational_tanh(T value, Clamp clamp, MultiplyAdd fma) {
  const T x = clamp(value, T(-10), T(10)), square = x * x;
  auto polynomial = [&](float a, float b, float c, float d) {
    return fma(fma(fma(fma(T(a), square, T(b)), square, T(c)), square, T(d)), square, T(1));
  };
  const T above = polynomial(1.52925259e-08, 2.19391705e-05, 0.00357431612, 0.134467977);
  const T below = polynomial(8.54772077e-07, 0.000341572319, 0.0261748144, 0.46780127);
  return clamp(x * above / below, T(-1), T(1));
}

template <class T>
C10_ALWAYS_INLINE auto quick_tanh(T x) {
  if constexpr (std::is_same_v<T, float>) {
    auto clamp = [](T a, T low, T high) { return a < low ? low : a > high ? high : a; };
    return rational_tanh(x, clamp, [](T a, T b, T c) { return a * b + c; });
  } else if constexpr (std::is_same_v<T, at::vec::Vectorized<float>>) {
    auto clamp = [](T a, T low, T high) { return at::vec::clamp(a, low, high); };
    return rational_tanh(x, clamp, [](T a, T b, T c) { return at::vec::fmadd(a, b, c); });
  } else if constexpr (sizeof(T) > sizeof(double)) {  // another kind of vector
    return x.tanh();
  } else {
    return std::tanh(x);
  }
}

// Torch moves a mask to and from an array of flags one lane at a time. These convert all at once.
template <class T, int N>
struct Flags {
  using Mask = at::vec::VecMask<T, N>;
  using Lanes = at::vec::VectorizedN<T, N>;
  typedef at::vec::int_same_size_t<T> Words __attribute__((vector_size(sizeof(T) * Mask::size())));
  typedef int8_t Bytes __attribute__((vector_size(Mask::size())));
  static size_t filled(size_t count = sizeof(Bytes)) { return std::min(count, sizeof(Bytes)); }
};

template <class T, int N, class Source, class... Count>
C10_ALWAYS_INLINE at::vec::VecMask<T, N> quick_mask(const Source& source, Count... count) {
  if constexpr (std::is_same_v<Source, bool*> || std::is_same_v<Source, const bool*>) {
    using F = Flags<T, N>;
    typename F::Bytes bytes{};
    std::memcpy(&bytes, source, F::filled(count...));
    const auto words = __builtin_convertvector(bytes != 0, typename F::Words);
    return F::Lanes::loadu(&words);
  } else {
    return at::vec::VecMask<T, N>::from(source, count...);
  }
}

template <class Vector, class... Arguments>
C10_ALWAYS_INLINE void quick_store(const Vector& vector, Arguments... arguments) {
  vector.store(arguments...);
}

template <class T, int N, class... Count>
C10_ALWAYS_INLINE void quick_store(at::vec::VecMask<T, N> mask, bool* flags, Count... count) {
  using F = Flags<T, N>;
  typename F::Words words;
  typename F::Lanes(mask).store(&words);
  const auto bytes = __builtin_convertvector(words != 0, typename F::Bytes) & 1;
  std::memcpy(flags, &bytes, F::filled(count...));
}
