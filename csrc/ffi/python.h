// A part of CPython's stable ABI, found in the running interpreter. The library therefore needs no
// Python header or library, and one build serves every Python, and hosts without one.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "core/common.h"

namespace tvm_kernels::python {

struct Object;

/// PyMethodDef, for METH_FASTCALL.
struct FastMethod {
  const char* name;
  Object* (*function)(Object* self, Object* const* args, ssize_t count);
  int flags = 0x80;
  const char* doc = nullptr;
};

template <class T>
T* find(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  if (!address) runtime_error("this process has no Python that exports ", name);
  return reinterpret_cast<T*>(address);
}

#define TK_FIND(name, ...) std::add_pointer_t<__VA_ARGS__> const name = find<__VA_ARGS__>(#name)
struct Api {
  TK_FIND(_Py_NoneStruct, Object);
  TK_FIND(PyBaseObject_Type, Object);
  TK_FIND(PyBool_Type, Object);
  TK_FIND(PyFloat_Type, Object);
  TK_FIND(PyLong_Type, Object);
  TK_FIND(PyUnicode_Type, Object);
  TK_FIND(PyExc_Exception, Object*);
  TK_FIND(PyExc_RuntimeError, Object*);
  TK_FIND(Py_DecRef, void(Object*));
  TK_FIND(Py_IncRef, void(Object*));
  TK_FIND(PyCapsule_GetPointer, void*(Object*, const char*));
  TK_FIND(PyCapsule_New, Object*(void*, const char*, void (*)(Object*)));
  TK_FIND(PyCFunction_NewEx, Object*(FastMethod*, Object*, Object*));
  TK_FIND(PyErr_Clear, void());
  TK_FIND(PyErr_ExceptionMatches, int(Object*));
  TK_FIND(PyErr_Occurred, Object*());
  TK_FIND(PyErr_SetString, void(Object*, const char*));
  TK_FIND(PyEval_RestoreThread, void(void*));
  TK_FIND(PyEval_SaveThread, void*());
  TK_FIND(PyFloat_AsDouble, double(Object*));
  TK_FIND(PyLong_AsLongLong, long long(Object*));
  TK_FIND(PyLong_FromLongLong, Object*(long long));
  TK_FIND(PyObject_CallFunctionObjArgs, Object*(Object*, ...));
  TK_FIND(PyObject_CallObject, Object*(Object*, Object*));
  TK_FIND(PyObject_GetAttr, Object*(Object*, Object*));
  TK_FIND(PyObject_IsTrue, int(Object*));
  TK_FIND(PyObject_SetAttrString, int(Object*, const char*, Object*));
  TK_FIND(PyObject_Type, Object*(Object*));
  TK_FIND(PyTuple_GetItem, Object*(Object*, ssize_t));
  TK_FIND(PyTuple_New, Object*(ssize_t));
  TK_FIND(PyTuple_SetItem, int(Object*, ssize_t, Object*));
  TK_FIND(PyTuple_Size, ssize_t(Object*));
  TK_FIND(PyUnicode_AsUTF8AndSize, const char*(Object*, ssize_t*));
  TK_FIND(PyUnicode_InternFromString, Object*(const char*));
};
#undef TK_FIND

inline const Api& api() {
  static const Api found;
  return found;
}

/// Thrown while a Python exception is set.
struct Raised {};

template <class T>
T* checked(T* result) {
  if (!result) throw Raised();
  return result;
}

/// For a call that may wait for the interpreter's lock. When Python exits, it ends a daemon thread
/// there by unwinding its stack, which would drop references without the lock. It sleeps instead.
template <class Body>
auto may_wait(Body body) {
  try {
    return body();
  } catch (...) {
    while (true) pause();
  }
}

/// Owns a reference. Like all else here, it needs the interpreter's lock.
class Ref {
 public:
  Ref() = default;
  explicit Ref(Object* owned) : object_(checked(owned)) {}
  Ref(Ref&& other) : object_(other.release()) {}
  Ref& operator=(Ref other) {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_) api().Py_DecRef(object_);
  }

  static Ref share(Object* object) {
    api().Py_IncRef(object);
    return Ref(object);
  }

  operator Object*() const { return object_; }
  Object* release() { return std::exchange(object_, nullptr); }

 private:
  Object* object_ = nullptr;
};

inline Object* none() { return api()._Py_NoneStruct; }
inline bool is_true(Object* object) { return api().PyObject_IsTrue(object) != 0; }
inline Object* type_of(Object* object) { return Ref(api().PyObject_Type(object)); }
inline Ref interned(const char* text) { return Ref(api().PyUnicode_InternFromString(text)); }

inline int64_t to_integer(Object* object) {
  const int64_t value = api().PyLong_AsLongLong(object);
  if (value == -1 && api().PyErr_Occurred()) throw Raised();
  return value;
}

inline Ref attribute(Object* object, Object* name) {
  return Ref(may_wait([&] { return api().PyObject_GetAttr(object, name); }));
}

inline Ref attribute(Object* object, const char* name) { return attribute(object, interned(name)); }

template <class... Args>
Ref call(Object* function, const Args&... args) {
  return Ref(may_wait([&] {
    return api().PyObject_CallFunctionObjArgs(function, static_cast<Object*>(args)...,
                                              static_cast<Object*>(nullptr));
  }));
}

inline Ref call_with_tuple(Object* function, Object* args) {
  return Ref(may_wait([&] { return api().PyObject_CallObject(function, args); }));
}

inline Object* item(Object* tuple, int index) {
  return checked(api().PyTuple_GetItem(tuple, index));
}

inline int size(Object* tuple) {
  const ssize_t count = api().PyTuple_Size(tuple);
  if (count < 0) throw Raised();
  return count;
}

/// Null unless `object` is a str that C can hold.
inline const char* c_string(Object* object) {
  ssize_t size = 0;
  const char* text = api().PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) api().PyErr_Clear();
  return text && std::strlen(text) == size_t(size) ? text : nullptr;
}

/// Empty unless `object` is an integer of 64 bits.
inline std::optional<int64_t> c_integer(Object* object) {
  const int64_t value = api().PyLong_AsLongLong(object);
  if (value != -1 || !api().PyErr_Occurred()) return value;
  api().PyErr_Clear();
  return {};
}

inline std::vector<int> integers(Object* tuple) {
  std::vector<int> values(size(tuple));
  for (size_t i = 0; i < values.size(); ++i) values[i] = to_integer(item(tuple, i));
  return values;
}

/// The tuple of `element(0)` to `element(count - 1)`.
template <class Element>
Ref tuple(int count, Element element) {
  Ref result(api().PyTuple_New(count));
  for (int i = 0; i < count; ++i) api().PyTuple_SetItem(result, i, element(i).release());
  return result;
}

/// Lets other Python threads run until the end of the scope.
class Unlocked {
 public:
  Unlocked() : thread_(api().PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() {
    may_wait([&] { api().PyEval_RestoreThread(thread_); });
  }

 private:
  void* thread_;
};

}  // namespace tvm_kernels::python
