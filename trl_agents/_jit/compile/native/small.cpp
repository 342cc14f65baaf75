// Matrix products and a sort for sizes at which a call of torch's library costs more than the work.
// Each takes an array of words. A matrix is its address, then its steps between batches, rows and
// columns.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "vectors.h"

namespace {

typedef int32_t Indices __attribute__((vector_size(4 * kLanes)));

struct Matrix {
  float* data;
  Word row, column;

  Matrix(const Word* x, Word k) : data((float*)x[0] + k * x[1]), row(x[2]), column(x[3]) {}
  INLINE float& operator()(Word i, Word j) const { return data[i * row + j * column]; }
  // Not a reference, which clang would take to be aligned.
  INLINE Vector* from(Word i, Word j) const { return (Vector*)(data + i * row + j); }
};

template <int first, int... lane>
INLINE Vector every_other(Vector a, Vector b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * lane + first)...);
#else
  return __builtin_shuffle(a, b, Indices{(2 * lane + first)...});
#endif
}

template <int first>
INLINE Vector every_other(Vector a, Vector b) {
  return every_other<first>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int height, int width>
INLINE void block(Word i, Word j, Word inner, const Matrix a, const Matrix b, const Matrix c) {
  Vector sums[height][width] = {};
  const float *left = &a(i, 0), *right = b.data + j;
  for (Word k = 0; k < inner; ++k, left += a.column, right += b.row) {
    Vector factors[width];
    UNROLLED(int x = 0; x < width; ++x) factors[x] = in_register(((const Vector*)right)[x]);
    UNROLLED(int y = 0; y < height; ++y) {
      UNROLLED(int x = 0; x < width; ++x) sums[y][x] += left[y * a.row] * factors[x];
    }
  }
  UNROLLED(int y = 0; y < height; ++y) {
    UNROLLED(int x = 0; x < width; ++x) *c.from(i + y, j + x * kLanes) = sums[y][x];
  }
}

template <int width>
void panel(Word rows, Word j, Word inner, const Matrix a, const Matrix b, const Matrix c) {
  Word i = 0;
  for (; i + 6 <= rows && i + 8 != rows; i += 6) block<6, width>(i, j, inner, a, b, c);
  for (; i + 4 <= rows; i += 4) block<4, width>(i, j, inner, a, b, c);
  for (; i + 2 <= rows; i += 2) block<2, width>(i, j, inner, a, b, c);
  if (i < rows) block<1, width>(i, j, inner, a, b, c);
}

// As many dot products at once as a vector has lanes, so that their sums fold into one vector.
template <int height>
void dots(Word i, Word columns, Word inner, const Matrix a, const Matrix b, const Matrix c) {
  constexpr int width = kLanes / height;
  Indices is_new;  // in the last vector of a row, which overlaps the one before
  UNROLLED(int lane = 0; lane < kLanes; ++lane) is_new[lane] = -(lane >= kLanes - inner % kLanes);
  for (Word start = 0; start < columns; start += width) {
    const Word j = std::min(start, columns - width);
    Vector sums[kLanes] = {};
    auto add = [&](Word k, auto kept) __attribute__((always_inline)) {
      Vector left[height];
      UNROLLED(int y = 0; y < height; ++y) left[y] = in_register(kept(*a.from(i + y, k)));
      UNROLLED(int x = 0; x < width; ++x) {
        const Vector right = in_register(kept(*(Vector*)(b.data + (j + x) * b.column + k)));
        UNROLLED(int y = 0; y < height; ++y) sums[y * width + x] += left[y] * right;
      }
    };
    for (Word k = 0; k + kLanes <= inner; k += kLanes) add(k, [](Vector x) { return x; });
    if (inner % kLanes) add(inner - kLanes, [&](Vector x) { return (Vector)((Indices)x & is_new); });
    UNROLLED(int left = kLanes / 2; left; left /= 2) {
      UNROLLED(int n = 0; n < left; ++n) {
        const Vector first = sums[2 * n], second = sums[2 * n + 1];
        sums[n] = every_other<0>(first, second) + every_other<1>(first, second);
      }
    }
    const Vector found = sums[0];
    UNROLLED(int y = 0; y < height; ++y) {
      if (c.column == 1) {
        std::memcpy(&c(i + y, j), (const float*)&found + y * width, 4 * width);
      } else {
        UNROLLED(int x = 0; x < width; ++x) c(i + y, j + x) = found[y * width + x];
      }
    }
  }
}

}  // namespace

extern "C" {

// batches, rows, columns, inner, a, b, c: c = a b. The rows of b and c are dense, and 16 or longer.
void product_by_rows(const Word* words) {
  const Word rows = words[1], columns = words[2], inner = words[3];
  for (Word k = 0; k < words[0]; ++k) {
    const Matrix a(words + 4, k), b(words + 8, k), c(words + 12, k);
    Word j = 0;
    for (; j + kWidest * kLanes <= columns; j += kWidest * kLanes) {
      panel<kWidest>(rows, j, inner, a, b, c);
    }
    for (; j + kLanes < columns && columns >= 2 * kLanes; j += 2 * kLanes) {
      panel<2>(rows, std::min(j, columns - 2 * kLanes), inner, a, b, c);
    }
    for (; j < columns; j += kLanes) panel<1>(rows, std::min(j, columns - kLanes), inner, a, b, c);
  }
}

// The same. The rows of a and the columns of b are dense. Both inner and columns are 16 or more.
void product_by_dots(const Word* words) {
  const Word rows = words[1], columns = words[2], inner = words[3];
  for (Word k = 0; k < words[0]; ++k) {
    const Matrix a(words + 4, k), b(words + 8, k), c(words + 12, k);
    Word i = 0;
    for (; i + 4 <= rows; i += 4) dots<4>(i, columns, inner, a, b, c);
    for (; i + 2 <= rows; i += 2) dots<2>(i, columns, inner, a, b, c);
    if (i < rows) dots<1>(i, columns, inner, a, b, c);
  }
}

// batches, rows, columns, a, b: b = a. The columns of a and the rows of b are dense.
void turn(const Word* words) {
  const Word rows = words[1], columns = words[2];
  for (Word k = 0; k < words[0]; ++k) {
    const Matrix a(words + 3, k), b(words + 7, k);
    if (std::min(rows, columns) < kLanes) {
      for (Word i = 0; i < rows; ++i) {
        for (Word j = 0; j < columns; ++j) b.data[i * b.row + j] = a.data[i + j * a.column];
      }
      continue;
    }
    for (Word top = 0; top < rows; top += kLanes) {
      for (Word left = 0; left < columns; left += kLanes) {
        const Word i = std::min(top, rows - kLanes), j = std::min(left, columns - kLanes);
        Vector tile[kLanes], next[kLanes];
        UNROLLED(int n = 0; n < kLanes; ++n) tile[n] = *(Vector*)(a.data + i + (j + n) * a.column);
        UNROLLED(int done = 1; done < kLanes; done *= 2) {
          UNROLLED(int n = 0; n < kLanes / 2; ++n) {
            next[n] = every_other<0>(tile[2 * n], tile[2 * n + 1]);
            next[n + kLanes / 2] = every_other<1>(tile[2 * n], tile[2 * n + 1]);
          }
          UNROLLED(int n = 0; n < kLanes; ++n) tile[n] = next[n];
        }
        UNROLLED(int n = 0; n < kLanes; ++n) *b.from(i + n, j) = tile[n];
      }
    }
  }
}

// rows, length, numbers, sorted numbers, their positions: a stable sort of each row. It takes linear
// time where their top bits are spread evenly, as those of a shuffle's are.
void sort_words(const Word* words) {
  const Word length = words[1];
  const int shift = __builtin_clzll(length | 1);
  auto bin = [&](Word x) { return (uint64_t(x) ^ uint64_t(1) << 63) >> shift; };
  std::vector<Word> ends;
  for (Word row = 0; row < words[0]; ++row) {
    const Word* given = (Word*)words[2] + row * length;
    Word *sorted = (Word*)words[3] + row * length, *order = (Word*)words[4] + row * length;
    ends.assign(bin(INT64_MAX) + 2, 0);
    for (Word k = 0; k < length; ++k) ++ends[bin(given[k]) + 1];
    const Word fullest = *std::max_element(ends.begin(), ends.end());
    for (size_t k = 1; k < ends.size(); ++k) ends[k] += ends[k - 1];
    for (Word k = 0; k < length; ++k) order[ends[bin(given[k])]++] = k;
    if (fullest > 16) {
      std::stable_sort(order, order + length, [&](Word x, Word y) { return given[x] < given[y]; });
    }
    for (Word k = 0; k < length; ++k) {
      const Word position = order[k], x = given[position];
      Word to = k;
      for (; to && sorted[to - 1] > x; --to) sorted[to] = sorted[to - 1], order[to] = order[to - 1];
      sorted[to] = x, order[to] = position;
    }
  }
}

}  // extern "C"
