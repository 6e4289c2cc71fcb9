// Three kernels, each with a mistake. The first two pass their tests all the same.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

constexpr int64_t TILE = 4;

// It writes all of its last tile.
static at::Tensor twice(const at::Tensor& x) {
  at::Tensor out = at::empty_like(x);
  const int64_t end = (x.numel() + TILE - 1) / TILE * TILE;
  for (int64_t i = 0; i < end; i++) out.data_ptr<float>()[i] = 2 * x.data_ptr<float>()[i];
  return out;
}

// It writes none of its last tile.
static at::Tensor halve(const at::Tensor& x) {
  at::Tensor out = at::empty_like(x);
  const int64_t end = x.numel() / TILE * TILE;
  for (int64_t i = 0; i < end; i++) out.data_ptr<float>()[i] = x.data_ptr<float>()[i] / 2;
  return out;
}

// It trusts its index.
static double gather(const at::Tensor& x, int64_t index) { return x.data_ptr<float>()[index]; }

TORCH_LIBRARY(tiles, library) {
  library.def("twice", &twice);
  library.def("halve", &halve);
  library.def("gather", &gather);
}
