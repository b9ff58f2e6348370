"""Users' own CUDA kernels: compiled by NVRTC, cached on disk, and called as operators are."""
