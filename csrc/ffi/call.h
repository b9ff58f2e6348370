// One call of an exported operator: reads its positional arguments, checks what holds for every
// operator, and hands the parameters to a back end.
#pragma once

#include <tvm/ffi/c_api.h>

#include <functional>
#include <optional>

#include "cpu/runtime.h"
#include "cuda/runtime.h"
#include "ffi/tensor.h"

namespace tvm_kernels {

/// A caller inside this library. It has a stream of its own, and lends scratch memory only when a
/// kernel needs it, so it passes None for that.
class EagerHost {
 public:
  /// Makes `host` the caller of this thread's operators until the end of the scope.
  class Scope {
   public:
    explicit Scope(EagerHost& host) { current_ = &host; }
    ~Scope() { current_ = nullptr; }
  };

  static EagerHost* current() { return current_; }

  /// Memory for work that this call queues on the stream, or null.
  virtual char* lend(int64_t bytes) = 0;

  void* stream = nullptr;

 private:
  static inline thread_local EagerHost* current_ = nullptr;
};

class Call {
 public:
  /// With an `explanation`, nothing runs: the back end says there what it would do.
  Call(const TVMFFIAny* args, int count, std::string* explanation)
      : args_(args), count_(count), explanation_(explanation) {}

  // Each of these reads the next argument, for the structs in csrc/args. One that is left off the
  // end counts as None.
  const Tensor& input(const char* name) { return array(name, false, true); }
  const Tensor& optional_input(const char* name) { return array(name, false, false); }
  const Tensor& output(const char* name) { return array(name, true, true); }
  const Tensor& optional_output(const char* name) { return array(name, true, false); }
  /// An array that is written only in places, such as a cache.
  const Tensor& updated(const char* name, bool required = true) {
    partial_ |= 1 << array_count_;
    return array(name, true, required);
  }
  const Tensor& scratch(const char* name) { return updated(name, !host_); }
  std::optional<double> number(const char* name);  ///< Finite, and within float32's range.
  std::optional<double> any_number(const char* name);
  std::optional<int64_t> integer(const char* name);
  std::optional<bool> flag(const char* name);
  std::optional<DType> dtype(const char* name, DTypeSet accepted);
  template <class Enum>
  std::optional<Enum> choice(const char* name, std::span<const std::string_view> texts) {
    const std::optional<int> position = find_text(name, texts);
    return position ? std::optional(Enum(*position)) : std::nullopt;
  }

  /// An output may be the very same view as an input, unless this was called for that input.
  void forbid_in_place(const Tensor& input) { not_in_place_ |= 1 << (&input - arrays_); }
  void forbid_all_in_place() { not_in_place_ = ~0u; }

  /// Checks the argument count, the devices and the overlaps. Call it after the operator's own
  /// checks, and before `run`.
  void finish_checks();

  // These hold after `finish_checks`.
  DLDevice device() const { return device_; }
  void* stream() const;
  bool is_explanation() const { return explanation_ != nullptr; }
  bool can_read_data() const { return device_.device_type == kDLCPU && !explanation_; }

  /// In place of absent scratch memory. Null if the back end will use none.
  template <class Params>
  char* borrow_scratch(const Params& params, int64_t bytes) const {
    if constexpr (cuda::kBuilt) {
      if (device_.device_type == kDLCUDA &&
          !cuda::uses_scratch(params, cuda::require_device(device_.device_id))) {
        return nullptr;
      }
    }
    return bytes > 0 && !explanation_ ? borrow(bytes) : nullptr;
  }

  template <class Params>
  void run(const Params& params) const {
    if (explanation_ && host_) return;  // It wants only the checks.
    if (device_.device_type == kDLCUDA) {
      if constexpr (cuda::kBuilt) {
        cuda::Launcher launcher(device_.device_id, stream(), explanation_);
        cuda::run(params, launcher);
      }
    } else if (explanation_) {
      *explanation_ += cpu::explain(cpu::isa_for<Params>(), cpu::threads_for(params.cpu_work()));
    } else {
      cpu::dispatch(params);
    }
  }

 private:
  static constexpr int kMaxArrays = 20;

  TVMFFIAny next() { return position_ < count_ ? args_[position_++] : TVMFFIAny{}; }
  std::optional<int> find_text(const char* name, std::span<const std::string_view> texts);
  const Tensor& array(const char* name, bool is_output, bool required);
  void check_devices();
  void check_overlaps() const;
  void map_fresh_outputs() const;
  char* borrow(int64_t bytes) const;

  const TVMFFIAny* args_;
  int count_, position_ = 0;
  std::string* explanation_;
  DLDevice device_{};
  Tensor arrays_[kMaxArrays];
  bool is_output_[kMaxArrays];
  uint32_t not_in_place_ = 0, partial_ = 0;
  int array_count_ = 0;
  EagerHost* host_ = EagerHost::current();
};

/// An option that has no default.
template <class T>
T required(const char* name, const std::optional<T>& value) {
  if (!value) type_error(name, " is None, expected a value");
  return *value;
}

/// Runs `binding` under tvm-ffi's calling convention: 0, or -1 with an error raised.
int invoke(const char* name, const std::function<void(Call&)>& binding, bool explain,
           const TVMFFIAny* args, int count, TVMFFIAny* result);

template <class Args>
int invoke(const char* name, void (*binding)(Call&, const Args&), bool explain,
           const TVMFFIAny* args, int count, TVMFFIAny* result) {
  const auto read_and_bind = [binding](Call& call) { binding(call, Args{call}); };
  return invoke(name, read_and_bind, explain, args, count, result);
}

}  // namespace tvm_kernels

/// Exports `void binding(Call&, const Args&)` under its own name, and a private twin that checks
/// and explains only.
#define TK_EXPORT_OPERATOR(binding)                                                         \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##binding(void*, const TVMFFIAny* args,       \
                                                        int32_t count, TVMFFIAny* result) { \
    return ::tvm_kernels::invoke(#binding, binding, false, args, count, result);            \
  }                                                                                         \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi__explain_##binding(                           \
      void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {                     \
    return ::tvm_kernels::invoke(#binding, binding, true, args, count, result);             \
  }
