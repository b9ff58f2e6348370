/* Lets NumPy allocate from the C library while ASan runs. ASan maps every large array afresh, and
 * the page faults of the references' temporaries would take most of the tests' time. */
#include <Python.h>
#include <numpy/arrayobject.h>

void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void __libc_free(void*);

static void* allocate(void* context, size_t size) { return __libc_malloc(size); }
static void* zeros(void* context, size_t count, size_t size) { return __libc_calloc(count, size); }
static void* resize(void* context, void* data, size_t size) { return __libc_realloc(data, size); }
static void release(void* context, void* data, size_t size) { __libc_free(data); }

static PyDataMem_Handler handler = {"unwatched", 1, {NULL, allocate, zeros, resize, release}};

/* For the arrays that this thread makes from now on. */
void set_watched(int is_watched) {
  if (PyArray_ImportNumPyAPI() < 0) return;
  PyObject* capsule = is_watched ? NULL : PyCapsule_New(&handler, "mem_handler", NULL);
  Py_XDECREF(PyDataMem_SetHandler(capsule));
  Py_XDECREF(capsule);
}
