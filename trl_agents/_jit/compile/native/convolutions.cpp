// A product of matrices whose rows and columns each run over three axes of a tensor. So the patches
// of a picture are a matrix without being copied, and both passes of a convolution are such products.
#include <algorithm>
#include <vector>

#include "vectors.h"

namespace {

constexpr Word kHeight = 6, kRowsAtOnce = 96, kInnerAtOnce = 256;  // which stay in the cache

// From its address, then the length and the step of each of six axes.
struct Matrix {
  float* data;
  std::vector<Word> rows, columns;

  Matrix(const Word* x) : data((float*)x[0]), rows(offsets(x + 1)), columns(offsets(x + 7)) {}

  static std::vector<Word> offsets(const Word* x) {
    std::vector<Word> found(x[0] * x[2] * x[4]);
    Word* next = found.data();
    for (Word i = 0; i < x[0]; ++i) {
      for (Word j = 0; j < x[2]; ++j) {
        for (Word k = 0; k < x[4]; ++k) *next++ = i * x[1] + j * x[3] + k * x[5];
      }
    }
    return found;
  }
};

struct Range {
  Word start, end;
};

template <int width>
void panel(Range rows, Word j, Range inner, const Matrix& a, const float* b, Matrix& c, bool adds) {
  const Word columns = c.columns.size(), *offsets = a.columns.data();
  for (Word i = rows.start; i < rows.end; i += kHeight) {
    const Word height = std::min(kHeight, rows.end - i);
    const float *left[kHeight], *right = b + inner.start * columns + j;
    UNROLLED(Word y = 0; y < kHeight; ++y) left[y] = a.data + a.rows[i + std::min(y, height - 1)];
    Vector sums[kHeight][width] = {};
    for (Word k = inner.start; k < inner.end; ++k, right += columns) {
      Vector factors[width];
      UNROLLED(int x = 0; x < width; ++x) factors[x] = in_register(((const Vector*)right)[x]);
      UNROLLED(int y = 0; y < kHeight; ++y) {
        UNROLLED(int x = 0; x < width; ++x) sums[y][x] += left[y][offsets[k]] * factors[x];
      }
    }
    UNROLLED(int y = 0; y < kHeight; ++y) {
      UNROLLED(int x = 0; x < width; ++x) {
        if (y >= height) continue;
        Vector* target = (Vector*)(c.data + c.rows[i + y] + c.columns[j + x * kLanes]);
        *target = adds ? *target + sums[y][x] : sums[y][x];
      }
    }
  }
}

}  // namespace

// adds, b, a, c: c = a b, or c += a b, in which entries of c may share their place.
// b is dense. The columns of c come in dense runs of 16.
extern "C" void product_of_patches(const Word* words) {
  const float* b = (float*)words[1];
  Matrix a(words + 2), c(words + 15);
  const Word height = c.rows.size(), width = c.columns.size(), depth = a.columns.size();
  for (Word i = 0; i < height; i += kRowsAtOnce) {
    for (Word k = 0; k < depth; k += kInnerAtOnce) {
      const Range rows{i, std::min(i + kRowsAtOnce, height)};
      const Range inner{k, std::min(k + kInnerAtOnce, depth)};
      const bool adds = words[0] || k;
      Word j = 0;
      for (; j + kWidest * kLanes <= width; j += kWidest * kLanes) {
        panel<kWidest>(rows, j, inner, a, b, c, adds);
      }
      for (; j + 2 * kLanes <= width; j += 2 * kLanes) panel<2>(rows, j, inner, a, b, c, adds);
      if (j < width) panel<1>(rows, j, inner, a, b, c, adds);
    }
  }
}

// target, bytes
extern "C" void clear(const Word* words) {
  std::fill_n((char*)words[0], words[1], 0);
}
