/* rms_norm from plain C, over DLPack structs. */
#include <stdio.h>
#include <tvm_kernels/abi.h>

static DLTensor floats(float* data, int32_t rank, int64_t* shape) {
  return (DLTensor){.data = data,
                    .device = {kDLCPU, 0},
                    .ndim = rank,
                    .dtype = {kDLFloat, 32, 1},
                    .shape = shape};
}

static TVMFFIAny array(DLTensor* tensor) {
  return (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = tensor};
}

/* Returns 0, or prints the error. */
static int rms_norm(DLTensor x, DLTensor weight, DLTensor out, double eps) {
  const TVMFFIAny args[] = {
      array(&x), array(&weight), array(&out), {.type_index = kTVMFFIFloat, .v_float64 = eps}};
  TVMFFIAny result = {.type_index = kTVMFFINone};
  if (__tvm_ffi_rms_norm(NULL, args, 4, &result) == 0) return 0;

  TVMFFIObjectHandle error;
  TVMFFIErrorMoveFromRaised(&error);
  const TVMFFIErrorCell* cell = (const TVMFFIErrorCell*)((TVMFFIObject*)error + 1);
  printf("%.*s: %.*s\n", (int)cell->kind.size, cell->kind.data, (int)cell->message.size,
         cell->message.data);
  TVMFFIObjectDecRef(error);
  return -1;
}

int main(void) {
  float x[2][2] = {{3, 4}, {-6, 8}}, weight[2] = {1, 10}, y[2][2];
  int64_t shape[] = {2, 2}, too_short[] = {1};
  if (rms_norm(floats(x[0], 2, shape), floats(weight, 1, shape), floats(y[0], 2, shape), 1e-6))
    return 1;
  printf("%.4f %.4f\n%.4f %.4f\n", y[0][0], y[0][1], y[1][0], y[1][1]);

  /* A C host gets every check that Python gets. */
  return !rms_norm(floats(x[0], 2, shape), floats(weight, 1, too_short), floats(y[0], 2, shape),
                   1e-6);
}
