// Stands in front of glibc's header of this name, for nvcc alone. glibc 2.41 added sinpi and cospi,
// and 2.42 rsqrt. CUDA declares them too, before 13.2 with other exception specifications. So
// glibc's get other names here, and lose the vector forms that are looked up by name.
#pragma push_macro("__MATHCALL_VEC")
#undef __MATHCALL_VEC
#define __MATHCALL_VEC __MATHCALL
#define cospi glibc_cospi
#define rsqrt glibc_rsqrt
#define sinpi glibc_sinpi

#include_next <bits/mathcalls.h>

#undef cospi
#undef rsqrt
#undef sinpi
#pragma pop_macro("__MATHCALL_VEC")
