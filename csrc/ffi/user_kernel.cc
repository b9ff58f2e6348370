// The binding of a kernel from compile_kernel. It takes the arrays, then the scalars, then the
// grid, the block and the shared bytes.
#include "cuda/user_kernel.h"

#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tuple.h>

#include <vector>

#include "ffi/call.h"
#include "ffi/exports.h"

namespace tvm_kernels {
namespace {

constexpr int kMaxArrays = 16, kMaxParameters = 32;

struct Parameter {
  std::string name;
  DType dtype;    // kNone for a pointer to anything.
  int alignment;  // 0 for a scalar.
  bool is_written;
};

union Value {
  void* pointer;
  int64_t integer;  // A narrower one is its low bytes.
  double real;
  float single;
};

void* read_array(Call& call, const Parameter& parameter) {
  const char* name = parameter.name.c_str();
  const Tensor& array = parameter.is_written ? call.updated(name) : call.input(name);
  if (parameter.dtype != DType::kNone) {
    const bool is_float8 = kFloat8s.contains(parameter.dtype);
    array.dtype({parameter.dtype, is_float8 ? DType::kUInt8 : parameter.dtype},
                "the kernel's pointer");
  }
  int64_t stride = array.element_size();
  for (int axis = array.rank() - 1; axis >= 0 && array.elements() > 0;
       stride *= array.size(axis--)) {
    if (array.size(axis) > 1 && array.stride(axis) != stride)
      value_error(name, " is strided, expected a contiguous array");
  }
  if (uintptr_t(array.data()) % parameter.alignment != 0) {
    value_error(name, " is misaligned, expected a multiple of ", parameter.alignment, " bytes");
  }
  return array.data();
}

int64_t read_integer(Call& call, const char* name, int64_t least, int64_t most) {
  const auto value = call.integer(name);
  if (!value) type_error(name, " is None, expected an integer");
  if (*value < least || *value > most)
    value_error(name, " is ", *value, ", expected ", least, " to ", most);
  return *value;
}

Value read_scalar(Call& call, const Parameter& parameter) {
  const char* name = parameter.name.c_str();
  if (parameter.dtype == DType::kFloat32 || parameter.dtype == DType::kFloat64) {
    const auto value = call.any_number(name);
    if (!value) type_error(name, " is None, expected a number");
    return parameter.dtype == DType::kFloat32 ? Value{.single = float(*value)}
                                              : Value{.real = *value};
  }
  if (parameter.dtype == DType::kBool) return {.integer = read_integer(call, name, 0, 1)};
  const bool is_signed = parameter.dtype < DType::kUInt8;
  const int bits = 8 << (int(parameter.dtype) - int(is_signed ? DType::kInt8 : DType::kUInt8));
  const int64_t most = INT64_MAX >> std::max(63 - bits + is_signed, 0);
  return {.integer = read_integer(call, name, is_signed ? -most - 1 : 0, most)};
}

void launch(Call& call, cuda::UserKernel& kernel, const std::vector<Parameter>& parameters) {
  Value values[kMaxParameters];
  void* args[kMaxParameters];
  for (size_t i = 0; i < parameters.size(); ++i) {
    args[i] = &values[i];
    if (parameters[i].alignment) values[i].pointer = read_array(call, parameters[i]);
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!parameters[i].alignment) values[i] = read_scalar(call, parameters[i]);
  }
  cuda::UserKernel::Shape shape;
  for (unsigned& size : shape.grid) size = read_integer(call, "grid", 0, INT32_MAX);
  for (unsigned& size : shape.block) size = read_integer(call, "block", 1, 1024);
  shape.shared_bytes = read_integer(call, "shared_bytes", 0, INT32_MAX);
  call.finish_checks();
  if (call.is_explanation()) return;
  if (call.device().device_type != kDLCUDA)
    value_error("the arrays are on cpu, expected a CUDA device");
  if (std::ranges::count(shape.grid, 0) == 0)
    kernel.launch(call.device().device_id, call.stream(), shape, args);
}

// Returns the function that launches, and the one that only checks.
ffi::Array<ffi::Function> bind(
    std::string name, std::string symbol, ffi::Map<int, ffi::Bytes> cubins,
    ffi::Array<ffi::Tuple<ffi::String, ffi::String, int, bool>> signature) {
  std::vector<Parameter> parameters;
  for (const auto& entry : signature) {
    parameters.push_back(
        {entry.get<0>(), dtype_named(std::string(entry.get<1>())), entry.get<2>(), entry.get<3>()});
  }
  const int arrays =
      std::ranges::count_if(parameters, [](const Parameter& p) { return p.alignment; });
  if (arrays < 1 || arrays > kMaxArrays || parameters.size() > kMaxParameters) {
    TVM_FFI_THROW(ValueError) << "compile_kernel: " << name << " has " << parameters.size()
                              << " parameters and " << arrays << " pointers, expected at most "
                              << kMaxParameters << " and 1 to " << kMaxArrays;
  }
  std::map<int, std::string> images;
  for (const auto& [architecture, cubin] : cubins)
    images[architecture] = std::string(cubin.data(), cubin.size());
  const auto kernel = std::make_shared<cuda::UserKernel>(symbol, std::move(images));
  const auto function = [&](bool explain) {
    return ffi::Function::FromPacked([=](ffi::PackedArgs args, ffi::Any* result) {
      TVM_FFI_CHECK_SAFE_CALL(invoke(
          name.c_str(), [&](Call& call) { launch(call, *kernel, parameters); }, explain,
          reinterpret_cast<const TVMFFIAny*>(args.data()), args.size(),
          reinterpret_cast<TVMFFIAny*>(result)));
    });
  };
  return {function(false), function(true)};
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(_bind_kernel, bind)

}  // namespace tvm_kernels
