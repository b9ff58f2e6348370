#include "ffi/weight.h"

#include <tuple>
#include <utility>

#include "core/pass.h"

namespace tvm_kernels {
namespace {

using enum WeightFormat;

// A C host's or CuPy's uint8 may hold float8 bits.
DType as_float8(DType dtype) { return dtype == DType::kUInt8 ? DType::kFloat8E4M3 : dtype; }

void check_plain(const WeightArgs& a, CheckedWeight& w) {
  for (const Tensor* part : {&a.scales, &a.zeros, &a.order}) {
    if (*part) value_error(part->name(), " is given, but ", a.codes.name(), " has no format");
  }
  w.format = kPlain;
  w.codes.dtype = as_float8(w.codes.dtype);
  w.columns = w.inputs = a.codes.size(-1);
}

// `size`, or that with its padding if the array's rows are about so long.
int64_t padded_like(const Tensor& array, int64_t size) {
  const int64_t own = array.rank() > 0 ? array.size(-1) : 0;
  return own >= size && own <= round_up<int64_t>(size, kWeightPadding) ? own : size;
}

void check_codes(const WeightArgs& a, Extents experts, CheckedWeight& w) {
  if (!a.inputs) type_error(a.codes.name(), " has a format, but None for its number of inputs");
  if (*a.inputs < 0 || *a.inputs > INT32_MAX) {
    value_error(a.codes.name(), " has ", *a.inputs, " inputs, expected 0 to ", INT32_MAX);
  }
  w.columns = w.inputs = *a.inputs;
  if (a.order) {
    a.order.dtype(DType::kInt32)
        .rank_between(a.codes.rank() - 1, a.codes.rank() - 1, experts.empty() ? "[K]" : "[E, K]")
        .shape(Shape(experts, {a.order.size(-1)}), "a row for each expert");
    w.columns = a.order.size(-1);
    w.order = expert_rows_of(a.order);
  }
  const bool has_bytes = w.format == kFloat8 || w.format == kInt8;
  const int64_t bytes =
      has_bytes ? padded_like(a.codes, w.columns) : round_up<int64_t>(w.columns, kChunkInputs) / 2;
  a.codes.dtype(DType::kUInt8, "quantised codes")
      .shape(Shape(a.codes.leading_shape(), {bytes}), "the codes of its inputs");
  if (has_bytes) w.codes.dtype = w.format == kInt8 ? DType::kInt8 : DType::kFloat8E4M3;
}

void check_scales(const WeightArgs& a, Extents experts, CheckedWeight& w) {
  if (!a.scales) type_error(a.scales.name(), " is None, expected an array");
  const DTypeSet dtypes = w.format == kMxfp4  ? DType::kUInt8
                          : w.format == kInt4 ? kActivations
                                              : DType::kFloat32;
  const int64_t blocks = ceil_div<int64_t>(w.outputs, 1 << Weight::kBlockOutputsLog2);
  w.has_blocks = w.format == kFloat8 && w.group_size && blocks < w.outputs && a.scales.rank() > 0 &&
                 a.scales.size(-1) == blocks;
  const int64_t width = w.has_blocks ? blocks : padded_like(a.scales, w.outputs);
  a.scales.dtype(dtypes).shape(Shape(experts, {w.groups(), width}), "groups by outputs");
  a.zeros.dtype(DType::kUInt8).shape(a.scales.shape(), "the shape of the scales");
  w.scales = matrices_of(a.scales);
  w.zeros = matrices_of(a.zeros);
}

}  // namespace

bool CheckedWeight::is_like(const CheckedWeight& other) const {
  const auto traits = [](const CheckedWeight& w) {
    return std::tuple(w.format, w.group_size, w.has_blocks, w.scales.dtype, w.zeros.dtype,
                      w.columns, w.order.dtype, w.order.data, w.order.expert_stride, w.order.step);
  };
  return traits(*this) == traits(other);
}

Matrices matrices_of(const Tensor& array) {
  if (!array) return {};
  const auto stride = [&](int axis) { return -axis <= array.rank() ? array.stride(axis) : 0; };
  return {array.data(), stride(-3), stride(-2), array.row().step, array.dtype()};
}

Matrices expert_rows_of(const Tensor& array) {
  Matrices rows = matrices_of(array);
  rows.expert_stride = std::exchange(rows.row_stride, 0);
  return rows;
}

int checked_group_size(Format format, std::optional<int64_t> group_size) {
  const int64_t size = group_size.value_or(format == Format::kInt4    ? 128
                                           : format == Format::kMxfp4 ? 32
                                                                      : -1);
  const auto expect = [&](bool is_right, const char* sizes) {
    if (is_right) return;
    value_error("group_size is ", size, ", expected ", sizes, " for ", kFormatTexts[int(format)]);
  };
  if (format == Format::kFloat8E4m3fn) expect(size == -1 || size == 128, "None, -1 or 128");
  if (format == Format::kInt8) expect(size == -1, "None or -1");
  if (format == Format::kMxfp4) expect(size == 32, "None or 32");
  expect(size == -1 || size == 32 || size == 64 || size == 128, "None, -1, 32, 64 or 128");
  return std::max<int>(size, 0);
}

CheckedWeight check_weight(const WeightArgs& a, bool has_experts) {
  const int rank = 2 + has_experts;
  const char* const axes = has_experts ? "[E, N, K]" : "[N, K]";
  // The caller knows the shape of a quantised weight's values, and not that of its codes.
  if (a.format && a.inputs && a.codes.rank() > 0 && a.codes.rank() != rank) {
    value_error(a.codes.name(), " has shape ", to_text(Shape(a.codes.leading_shape(), {*a.inputs})),
                ", expected ", axes);
  }
  a.codes.rank_between(rank, rank, axes);
  CheckedWeight w{};
  w.array = &a.codes;
  w.experts = has_experts ? a.codes.size(0) : 1;
  w.outputs = a.codes.size(-2);
  w.codes = matrices_of(a.codes);
  if (!a.format) {
    check_plain(a, w);
    return w;
  }
  w.format = WeightFormat(int(*a.format) + 1);
  w.group_size = checked_group_size(*a.format, a.group_size);
  for (const Tensor* part : {&a.zeros, &a.order}) {
    if (*part && w.format != kInt4) value_error(part->name(), " is given, but only int4 has one");
  }
  check_codes(a, a.codes.shape().first(has_experts), w);
  check_scales(a, a.codes.shape().first(has_experts), w);
  return w;
}

void check_weight_dtype(const CheckedWeight& w, DType dtype, const char* whose) {
  if (w.format == kPlain) {
    if (w.codes.dtype != dtype) w.array->dtype(dtype, concat("the dtype of ", whose).c_str());
  } else if (!kActivations.contains(dtype) && w.codes.dtype != dtype) {
    type_error(w.array->name(), " has the format ", kFormatTexts[int(w.format) - 1], ", expected ",
               name_of(dtype), " (the dtype of ", whose, ")");
  }
}

void check_order(const CheckedWeight& w) {
  for (int64_t expert = 0; w.order && expert < w.experts; ++expert) check_expert_order(w, expert);
}

void check_expert_order(const CheckedWeight& w, int64_t expert) {
  for (int64_t column = 0; w.order && column < w.columns; ++column) {
    const int32_t input = read_element<int32_t>(w.order.address(expert, 0, column));
    if (input >= -1 && input < w.inputs) continue;
    value_error("the order of ", w.array->name(), " holds ", input, ", expected -1 to ",
                w.inputs - 1);
  }
}

}  // namespace tvm_kernels
