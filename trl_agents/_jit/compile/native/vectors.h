// The processor's widest vector of floats, for our own routines.
#include <cstdint>

using Word = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16, kWidest = 4;  // 6 rows of kWidest vectors fit in the registers
#elif defined(__AVX__)
constexpr int kLanes = 8, kWidest = 2;
#else
constexpr int kLanes = 4, kWidest = 2;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for

// GCC would load it again for each use.
INLINE Vector in_register(Vector x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}
