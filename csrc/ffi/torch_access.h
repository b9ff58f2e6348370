// What an eager call needs of PyTorch. There are two ways to it, both found in the running process.
#pragma once

#include <dlfcn.h>
#include <dlpack/dlpack.h>

#include <memory>
#include <span>

#include "core/dtype.h"
#include "ffi/python.h"

namespace tvm_kernels {

/// Its functions may throw python::Raised.
class TorchAccess {
 public:
  /// What an `AtenTensorHandle` of the stable ABI points to. Its destructor makes functions return
  /// it as they do an at::Tensor.
  struct Tensor {
    void* implementation;
    ~Tensor() {}
  };
  struct Deleter {
    int32_t (*function)(Tensor*);
    void operator()(Tensor* tensor) const { function(tensor); }
  };
  using OwnedTensor = std::unique_ptr<Tensor, Deleter>;

  struct Layout {
    std::span<const int64_t> shape;
    const int64_t* strides;  ///< Null if it is contiguous.
    DType dtype;
    DLDevice device;
  };

  virtual ~TorchAccess() = default;

  /// Whether a mode, a transform or a tracer has to see every operator of this thread.
  virtual bool is_watched() const = 0;

  /// Fails for a tensor that is more than its memory, such as one that needs a gradient, and for
  /// one without plain memory, such as a sparse one or a view of a storage that was freed.
  virtual bool describe(python::Object* tensor, DLTensor& view) const = 0;

  /// For the current stream, on the device of `first`. It may be null.
  virtual python::Ref allocate(python::Object* first, const Layout& layout,
                               DLTensor& view) const = 0;

  /// The same for memory that no one else sees. It needs no interpreter's lock.
  virtual char* allocate_bytes(int64_t count, DLDevice device, OwnedTensor& owner) const = 0;

 protected:
  /// Finds the functions that `torch._C` links to.
  class Symbols {
   public:
    struct Symbol {
      void* address;
      template <class Function>
      operator Function*() const {
        return reinterpret_cast<Function*>(address);
      }
    };

    explicit Symbols(python::Object* parts)
        : library_(dlopen(python::c_string(python::attribute(parts, "library")),
                          RTLD_LAZY | RTLD_NOLOAD)) {}

    Symbol find(const char* name) const { return {library_ ? dlsym(library_, name) : nullptr}; }
    Symbol need(const char* name) {
      const Symbol symbol = find(name);
      lacks_any |= !symbol.address;
      return symbol;
    }

    bool lacks_any = false;

   private:
    void* library_;
  };
};

// `parts` comes from torch_shortcut.py. Each is null if this PyTorch lacks something.
std::unique_ptr<TorchAccess> stable_torch_access(python::Object* parts,
                                                 const DLPackExchangeAPI& exchange);
std::unique_ptr<TorchAccess> direct_torch_access(python::Object* parts);

}  // namespace tvm_kernels
