// What the code of every segment starts with.
#include <torch/csrc/inductor/cpp_prefix.h>

#include <ATen/cpu/vec/vec.h>

// Torch's product for small matrices, all in rows. Its own header takes seconds to compile.
namespace at::native::cpublas {
void brgemm(int64_t rows, int64_t columns, int64_t inner, int64_t left_step, int64_t right_step,
            int64_t result_step, const bool add, const float* left, const float* right,
            float* result, bool is_packed);
}

template <int rows, int columns>
[[gnu::flatten]] void transpose(const float* source, int64_t step, float* target) {
  constexpr int tile = at::vec::Vectorized<float>::size();
  constexpr int whole_rows = rows - rows % tile, whole_columns = columns - columns % tile;
  auto band = [&](int row, auto height) {
    const float* from = source + row * step;
    for (int column = 0; column < whole_columns; column += tile) {
      at::vec::transpose_mxn<float, height, tile>(
          from + column, step, target + column * rows + row, rows);
    }
    if constexpr (whole_columns < columns) {
      at::vec::transpose_mxn<float, height, columns - whole_columns>(
          from + whole_columns, step, target + whole_columns * rows + row, rows);
    }
  };
  for (int row = 0; row < whole_rows; row += tile) band(row, std::integral_constant<int, tile>());
  if constexpr (whole_rows < rows) band(whole_rows, std::integral_constant<int, rows % tile>());
}
