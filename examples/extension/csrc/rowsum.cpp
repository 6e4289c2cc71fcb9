#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

static at::Tensor rowsum(const at::Tensor& input) {
  const at::Tensor matrix = input.contiguous();
  const int64_t rows = matrix.size(0);
  const int64_t columns = matrix.size(1);
  at::Tensor sums = at::empty({rows}, matrix.options());
  const float* values = matrix.const_data_ptr<float>();
  for (int64_t row = 0; row < rows; row++) {
    float sum = 0;
    for (int64_t column = 0; column < columns; column++) {
      sum += values[row * columns + column];
    }
    sums.mutable_data_ptr<float>()[row] = sum;
  }
  return sums;
}

TORCH_LIBRARY(rowsum, library) {
  library.def("rowsum", &rowsum);
}
