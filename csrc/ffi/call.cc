#include "ffi/call.h"

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <cfloat>
#include <cmath>

#include "cpu/arithmetic.h"
#include "cpu/pages.h"
#include "ffi/overlap.h"

namespace tvm_kernels {
namespace {

using tvm::ffi::AnyView;

AnyView view(const TVMFFIAny& value) { return AnyView::CopyFromTVMFFIAny(value); }

bool is_none(AnyView value) { return value.type_index() == kTVMFFINone; }

std::optional<std::string_view> as_text(const AnyView& value) {
  const auto* raw = reinterpret_cast<const TVMFFIAny*>(&value);
  if (raw->type_index == kTVMFFIRawStr && raw->v_c_str) return raw->v_c_str;
  if (raw->type_index == kTVMFFISmallStr) return std::string_view(raw->v_bytes, raw->small_str_len);
  if (raw->type_index != kTVMFFIStr) return std::nullopt;
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(raw->v_obj);
  return std::string_view(bytes->data, bytes->size);
}

std::string describe(const AnyView& value) {
  if (const auto text = as_text(value)) return concat('"', *text, '"');
  switch (value.type_index()) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return value.cast<bool>() ? "True" : "False";
    case kTVMFFIInt:
      return concat(value.cast<int64_t>());
    case kTVMFFIFloat: {
      const std::string text = concat(value.cast<double>());
      return text.find_first_not_of("-0123456789") == text.npos ? text + ".0" : text;
    }
    case kTVMFFIDataType:
      return to_text(value.cast<DLDataType>());
    case kTVMFFITensor:
    case kTVMFFIDLTensorPtr:
      return "an array";
    default:
      // The oldest tvm-ffi has no index for this type.
      if (value.GetTypeKey() == "ffi.BigInt") return "an integer beyond 64 bits";
      return "of type " + value.GetTypeKey();
  }
}

std::string describe(DLDevice device) {
  return device.device_type == kDLCPU ? "cpu" : concat("cuda:", device.device_id);
}

template <class T>
T read(const char* name, AnyView value, const char* expected) {
  if (const std::optional<T> result = value.try_cast<T>()) return *result;
  type_error(name, " is ", describe(value), ", expected ", expected);
}

template <class T>
std::optional<T> read_optional(const char* name, AnyView value, const char* expected) {
  if (is_none(value)) return std::nullopt;
  return read<T>(name, value, expected);
}

}  // namespace

const Tensor& Call::array(const char* name, bool is_output, bool required) {
  const AnyView value = view(next());
  Tensor& tensor = arrays_[array_count_];
  if (is_none(value) && !required) {
    tensor.assign_absent(name);
  } else {
    const std::optional<DLTensor*> given = value.try_cast<DLTensor*>();
    if (!given || !*given) type_error(name, " is ", describe(value), ", expected an array");
    tensor.assign(name, **given, explanation_ != nullptr);
  }
  is_output_[array_count_++] = is_output && tensor;
  return tensor;
}

std::optional<double> Call::any_number(const char* name) {
  return read_optional<double>(name, view(next()), "a number");
}

std::optional<double> Call::number(const char* name) {
  const AnyView given = view(next());
  if (is_none(given)) return std::nullopt;
  const double value = read<double>(name, given, "a number");
  if (!(std::abs(value) <= FLT_MAX)) {
    value_error(name, " is ", value, ", expected a finite float32 value");
  }
  return value;
}

std::optional<int64_t> Call::integer(const char* name) {
  return read_optional<int64_t>(name, view(next()), "an integer");
}

std::optional<bool> Call::flag(const char* name) {
  return read_optional<bool>(name, view(next()), "a bool");
}

std::optional<DType> Call::dtype(const char* name, DTypeSet accepted) {
  const AnyView value = view(next());
  if (is_none(value)) return std::nullopt;
  DType dtype = DType::kNone;
  if (const auto text = as_text(value)) {
    dtype = dtype_named(*text);
  } else if (value.type_index() == kTVMFFIDataType) {
    dtype = to_dtype(value.cast<DLDataType>());
  }
  if (accepted.contains(dtype)) return dtype;
  type_error(name, " is ", describe(value), ", expected ", accepted.text());
}

std::optional<int> Call::find_text(const char* name, std::span<const std::string_view> texts) {
  const AnyView value = view(next());
  if (is_none(value)) return std::nullopt;
  const auto text = as_text(value);
  if (const auto found = std::ranges::find(texts, text.value_or("")); found != texts.end()) {
    return found - texts.begin();
  }
  std::string expected;
  for (auto option : texts) expected += concat(expected.empty() ? "\"" : " or \"", option, '"');
  throw Error(text ? "ValueError" : "TypeError",
              concat(name, " is ", describe(value), ", expected ", expected));
}

void Call::finish_checks() {
  if (position_ < count_) type_error("got ", count_, " arguments, expected at most ", position_);
  check_devices();
  check_overlaps();
  if (device_.device_type == kDLCUDA) cuda::require_device(device_.device_id);
  if (can_read_data()) map_fresh_outputs();
}

void Call::map_fresh_outputs() const {
  for (int i = 0; i < array_count_; ++i) {
    const Tensor& out = arrays_[i];
    if (!is_output_[i] || partial_ >> i & 1) continue;
    const bool is_dense = out.end() - out.begin() == uintptr_t(out.elements() * out.element_size());
    if (is_dense) cpu::map_fresh_pages(out.begin(), out.end());
  }
}

void Call::check_devices() {
  const Tensor& first = arrays_[0];
  device_ = first.device();
  for (const Tensor& array : std::span(arrays_, array_count_)) {
    if (array && (array.device().device_type != device_.device_type ||
                  array.device().device_id != device_.device_id)) {
      value_error(array.name(), " is on ", describe(array.device()), ", expected ",
                  describe(device_), " (the device of ", first.name(), ")");
    }
  }
}

void Call::check_overlaps() const {
  for (int i = 0; i < array_count_; ++i) {
    if (!is_output_[i]) continue;
    const Tensor& out = arrays_[i];
    if (overlaps_itself(out)) {
      value_error(out.name(), " overlaps itself, expected a place of its own for every element");
    }
    for (int j = 0; j < array_count_; ++j) {
      const Tensor& other = arrays_[j];
      if (!other || (is_output_[j] && j >= i)) continue;
      const bool may_be_same = !is_output_[j] && !(not_in_place_ >> j & 1);
      if ((may_be_same && same_view(out, other)) || !overlap(out, other)) continue;
      value_error(out.name(), " overlaps ", other.name(), ", expected separate memory",
                  may_be_same ? " or the very same view" : "");
    }
  }
}

char* Call::borrow(int64_t bytes) const {
  if (char* memory = host_->lend(bytes)) return memory;
  throw std::bad_alloc();
}

void* Call::stream() const {
  return host_ ? host_->stream : TVMFFIEnvGetStream(kDLCUDA, device_.device_id);
}

int invoke(const char* name, const std::function<void(Call&)>& binding, bool explain,
           const TVMFFIAny* args, int count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  try {
    const cpu::DefaultArithmetic arithmetic;
    std::string explanation;
    Call call(args, count, explain ? &explanation : nullptr);
    binding(call);
    if (explain) {
      const std::string text =
          concat(name, ": ", explanation.empty() ? "nothing to do" : explanation);
      const TVMFFIByteArray bytes{text.data(), text.size()};
      return TVMFFIStringFromByteArray(&bytes, result);
    }
  } catch (const std::bad_alloc&) {
    throw tvm::ffi::Error("MemoryError", concat(name, ": out of memory"), "");
  } catch (const Error& error) {
    throw tvm::ffi::Error(error.kind, concat(name, ": ", error.what()), "");
  }
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace tvm_kernels
