// The usual eager call from PyTorch, as a built-in Python function of (inputs, outs, attributes).
// It allocates the missing results, and runs an operator on the tensors' current stream. Whatever
// is more than plain tensors and plain scalars goes to the general function in Python. So does a
// call that is refused or finds no memory, which gets its error there.
#include "ffi/call.h"
#include "ffi/exports.h"
#include "ffi/torch_access.h"

namespace tvm_kernels {
namespace {

namespace py = python;
using py::api;
using py::c_integer;
using py::c_string;
using py::Object;
using py::Ref;

constexpr int kMaxArguments = 32, kMaxOutputs = 6;

// Whether its strides differ from the usual ones only where no element depends on them. A result
// keeps those, as `empty_like` does: they tell PyTorch that one channel is the last.
bool is_oddly_contiguous(const DLTensor& tensor) {
  bool is_odd = false, has_gaps = false, is_empty = false;
  uint64_t usual = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    const bool differs = uint64_t(tensor.strides[axis]) != usual;
    is_odd |= differs;
    has_gaps |= differs && tensor.shape[axis] > 1;
    is_empty |= tensor.shape[axis] == 0;
    usual *= std::max<int64_t>(tensor.shape[axis], 1);
  }
  return is_odd && (!has_gaps || is_empty);
}

// Null unless `capsule` holds DLPack's exchange table, in our version.
const DLPackExchangeAPI* exchange_table(Object* capsule) {
  const auto* table = static_cast<const DLPackExchangeAPI*>(
      api().PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!table) api().PyErr_Clear();
  const bool is_known = table && table->header.version.major == DLPACK_MAJOR_VERSION;
  return is_known ? table : nullptr;
}

// An operator, and the parts that torch_shortcut.py gives for it.
struct Shortcut {
  struct Rule {
    Ref function;
    std::vector<int> positions;
    Ref usual;  // What it gives when all of its arguments are None, or None.
  };

  Shortcut(ffi::Function function, ffi::Function checker, Object* given)
      : function(function), checker(checker), parts(given) {
    if (exchange) {
      torch = py::is_true(part("is_direct")) ? direct_torch_access(parts)
                                             : stable_torch_access(parts, *exchange);
    }
    const Ref declared = part("rules");
    for (int i = 0; i < py::size(declared); ++i) {
      Object* rule = py::item(declared, i);
      rules.push_back({Ref::share(py::item(rule, 0)), py::integers(py::item(rule, 1)),
                       Ref::share(py::item(rule, 2))});
    }
  }

  Ref part(const char* name) const { return py::attribute(parts, name); }

  ffi::Function function, checker;
  Object* parts;  // Valid only in the constructor.
  std::vector<Rule> rules;
  std::vector<int> updated = py::integers(part("updated"));
  bool has_scratch = py::is_true(part("has_scratch"));
  int64_t large_result = py::to_integer(part("large_result"));
  std::unique_ptr<TorchAccess> torch;
  const DLPackExchangeAPI* exchange = exchange_table(part("exchange"));
  Ref general = part("general"), unwanted = part("unwanted");
  Ref tensor_type = Ref::share(py::item(part("plain"), 0));
  Ref parameter_type = Ref::share(py::item(part("plain"), 1));
  Ref forward_ad = part("forward_ad"), level_name = py::interned("_current_level");
  Ref increment_version = part("increment_version");
};

// Its steps fail, with nothing written, to leave the call to the general function.
class EagerCall final : EagerHost {
 public:
  EagerCall(const Shortcut& shortcut, Object* inputs, Object* outs, Object* attributes)
      : s_(shortcut),
        inputs_(inputs),
        outs_(outs),
        attributes_(attributes),
        input_count_(py::size(inputs)),
        output_count_(s_.rules.size()),
        first_attribute_(input_count_ + output_count_ + s_.has_scratch),
        count_(first_attribute_ + py::size(attributes)) {}

  /// The outputs and then the updated inputs, or null.
  Ref run() {
    if (count_ > kMaxArguments || output_count_ > kMaxOutputs || !prepare() || !launch()) return {};
    const auto updated = [&](int i) { return py::item(inputs_, s_.updated[i]); };
    const int updated_count = s_.updated.size();
    if (given_count_ + updated_count > 0) {
      py::call(s_.increment_version, py::tuple(given_count_ + updated_count, [&](int i) {
                 return Ref::share(i < given_count_ ? given_[i] : updated(i - given_count_));
               }));
    }
    return py::tuple(output_count_ + updated_count, [&](int i) {
      if (i >= output_count_) return Ref::share(updated(i - output_count_));
      if (missing_[i].tensor) return std::move(missing_[i].tensor);
      Object* out = py::item(outs_, i);
      return Ref::share(out == s_.unwanted ? py::none() : out);
    });
  }

 private:
  struct Result {
    int rank = -1;  // Unless it is to be allocated.
    int64_t sizes[kMaxRank];
    const int64_t* strides;
    DType dtype;
    Ref tensor;
  };

  DLDevice device() const { return tensors_[0].device; }

  bool prepare() try {
    return !is_watched() && read_given() && plan_missing() && check_if_large() &&
           allocate_missing();
  } catch (const py::Raised&) {
    if (!api().PyErr_ExceptionMatches(*api().PyExc_Exception)) throw;
    api().PyErr_Clear();
    return false;
  }

  bool is_watched() const {
    return s_.torch->is_watched() ||
           py::to_integer(py::attribute(s_.forward_ad, s_.level_name)) >= 0;
  }

  bool read_given() {
    for (int i = 0; i < count_; ++i) args_[i] = {};
    for (int i = 0; i < input_count_; ++i) {
      Object* input = py::item(inputs_, i);
      if ((i == 0 || input != py::none()) && !read_array(i, input)) return false;
    }
    if (device().device_type != kDLCPU && device().device_type != kDLCUDA) return false;
    for (int i = 0; i < output_count_; ++i) {
      Object* out = py::item(outs_, i);
      if (out == py::none() || out == s_.unwanted) continue;
      if (!read_array(input_count_ + i, out)) return false;
      given_[given_count_++] = out;
    }
    for (int i = first_attribute_; i < count_; ++i) {
      Object* value = py::item(attributes_, i - first_attribute_);
      if (value != py::none() && !read_scalar(value, args_[i])) return false;
    }
    return true;
  }

  bool read_array(int position, Object* array) {
    Object* type = py::type_of(array);
    return (type == s_.tensor_type || type == s_.parameter_type) &&
           s_.torch->describe(array, pass_array(position));
  }

  DLTensor& pass_array(int position) {
    args_[position].type_index = kTVMFFIDLTensorPtr;
    args_[position].v_ptr = &tensors_[position];
    return tensors_[position];
  }

  static bool read_scalar(Object* value, TVMFFIAny& arg) {
    Object* type = py::type_of(value);
    if (type == api().PyFloat_Type) {
      arg.type_index = kTVMFFIFloat;
      arg.v_float64 = api().PyFloat_AsDouble(value);
    } else if (type == api().PyLong_Type || type == api().PyBool_Type) {
      const std::optional<int64_t> integer = c_integer(value);
      if (integer) arg.type_index = type == api().PyLong_Type ? kTVMFFIInt : kTVMFFIBool;
      arg.v_int64 = integer.value_or(0);
    } else if (type == api().PyUnicode_Type) {
      arg.v_c_str = c_string(value);
      if (arg.v_c_str) arg.type_index = kTVMFFIRawStr;
    }
    return arg.type_index != kTVMFFINone;
  }

  bool plan_missing() {
    for (int i = 0; i < output_count_; ++i) {
      if (py::item(outs_, i) == py::none() && !plan(apply(s_.rules[i]), missing_[i])) return false;
    }
    return true;
  }

  Ref apply(const Shortcut::Rule& rule) const {
    const auto argument = [&](int at) {
      return at < input_count_ ? py::item(inputs_, at) : py::item(attributes_, at - input_count_);
    };
    const auto is_none = [&](int at) { return argument(at) == py::none(); };
    if (rule.usual != py::none() && std::ranges::all_of(rule.positions, is_none)) {
      return Ref::share(rule.usual);
    }
    const auto given = [&](int i) { return Ref::share(argument(rule.positions[i])); };
    return py::call_with_tuple(rule.function, py::tuple(rule.positions.size(), given));
  }

  // From a rule's shape and dtype name.
  bool plan(Object* layout, Result& result) const {
    Object *shape = py::item(layout, 0), *name = py::item(layout, 1);
    const DLTensor& first = tensors_[0];
    const bool has_shape = shape != py::none(), has_dtype = name != py::none();
    const char* text = has_dtype ? c_string(name) : nullptr;
    result.dtype = has_dtype ? dtype_named(text ? text : "") : to_dtype(first.dtype);
    result.rank = has_shape ? py::size(shape) : first.ndim;
    if (result.rank > kMaxRank) return false;
    for (int i = 0; i < result.rank; ++i) {
      result.sizes[i] = has_shape ? c_integer(py::item(shape, i)).value_or(-1) : first.shape[i];
    }
    result.strides =
        !has_shape && !has_dtype && is_oddly_contiguous(first) ? first.strides : nullptr;
    return result.dtype != DType::kNone;
  }

  // As the general function does, so that a call past a limit allocates nothing.
  bool check_if_large() {
    bool is_large = false;
    for (const Result& result : std::span(missing_, output_count_)) {
      double elements = 1;
      for (int i = 0; i < result.rank; ++i) elements *= result.sizes[i];
      is_large |= elements >= s_.large_result;
    }
    if (!is_large) return true;
    for (int i = 0; i < output_count_; ++i) {
      Result& result = missing_[i];
      if (result.rank < 0) continue;
      pass_array(input_count_ + i) = {.device = device(),
                                      .ndim = result.rank,
                                      .dtype = ffi::StringToDLDataType(name_of(result.dtype)),
                                      .shape = result.sizes};
    }
    return succeeds(s_.checker);
  }

  bool allocate_missing() {
    for (int i = 0; i < output_count_; ++i) {
      Result& result = missing_[i];
      if (result.rank < 0) continue;
      const TorchAccess::Layout layout{
          {result.sizes, size_t(result.rank)}, result.strides, result.dtype, device()};
      result.tensor =
          s_.torch->allocate(py::item(inputs_, 0), layout, pass_array(input_count_ + i));
      if (!result.tensor) return false;
    }
    return true;
  }

  char* lend(int64_t bytes) override { return s_.torch->allocate_bytes(bytes, device(), scratch_); }

  bool launch() {
    const auto [type, id] = device();
    if (type == kDLCUDA && s_.exchange->current_work_stream(type, id, &stream)) throw py::Raised();
    const py::Unlocked unlocked;
    return succeeds(s_.function);
  }

  bool succeeds(const ffi::Function& function) {
    const Scope scope(*this);
    try {
      ffi::Any ignored;
      function.CallPacked(reinterpret_cast<const ffi::AnyView*>(args_), count_, &ignored);
      return true;
    } catch (const ffi::Error& error) {
      // These come before any write.
      const std::string kind = error.kind();
      if (kind == "TypeError" || kind == "ValueError" || kind == "MemoryError") return false;
      throw std::runtime_error(error.message());
    }
  }

  const Shortcut& s_;
  Object *inputs_, *outs_, *attributes_;
  const int input_count_, output_count_, first_attribute_, count_;
  TVMFFIAny args_[kMaxArguments];
  DLTensor tensors_[kMaxArguments];
  Result missing_[kMaxOutputs];
  Object* given_[kMaxOutputs];  // The results that the caller gave.
  int given_count_ = 0;
  TorchAccess::OwnedTensor scratch_;
};

Shortcut* shortcut_in(Object* capsule) {
  return static_cast<Shortcut*>(api().PyCapsule_GetPointer(capsule, nullptr));
}

Object* call_shortcut(Object* capsule, Object* const* args, ssize_t count) {
  try {
    if (count != 3) runtime_error("expected inputs, outs and attributes");
    const Shortcut& shortcut = *shortcut_in(capsule);
    Ref results = EagerCall(shortcut, args[0], args[1], args[2]).run();
    if (!results) results = py::call(shortcut.general, args[0], args[1], args[2]);
    return results.release();
  } catch (const py::Raised&) {
  } catch (const std::exception& error) {
    api().PyErr_SetString(*api().PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Sets `parts.shortcut`, if this PyTorch has all that it needs. Call it with the interpreter's
// lock.
void bind(ffi::Function function, ffi::Function checker, ffi::ObjectRef parts) {
  static py::FastMethod method{"torch_shortcut", call_shortcut};
  TVM_FFI_ICHECK_EQ(parts->type_index(), kTVMFFIOpaquePyObject);
  auto* given = static_cast<Object*>(
      TVMFFIOpaqueObjectGetCellPtr(const_cast<ffi::Object*>(parts.get()))->handle);
  try {
    auto shortcut = std::make_unique<Shortcut>(function, checker, given);
    if (!shortcut->torch) return;
    const Ref capsule(
        api().PyCapsule_New(shortcut.get(), nullptr, [](Object* own) { delete shortcut_in(own); }));
    shortcut.release();
    const Ref callable(api().PyCFunction_NewEx(&method, capsule, nullptr));
    if (api().PyObject_SetAttrString(given, "shortcut", callable)) throw py::Raised();
  } catch (const py::Raised&) {
    throw ffi::EnvErrorAlreadySet();
  }
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(_bind_torch_shortcut, bind)

}  // namespace tvm_kernels
