"""What this machine and this build have."""

import importlib.metadata
import platform
import re
import sys
from pathlib import Path

from ._library import exported, get_num_threads, library_path


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def gpus() -> tuple[list[str], str | None]:
    """A description of each GPU; or none, and why CUDA cannot be used."""
    try:
        count = exported("_cuda_device_count")()
        return [str(exported("_describe_cuda_device")(i)) for i in range(count)], None
    except RuntimeError as error:
        return [], str(error)


def describe() -> dict[str, str]:
    import tvm_kernels

    build, (devices, problem) = exported("_build_info")(), gpus()
    cuda = f"CUDA {build['cuda_version']} for architectures {build['cuda_architectures']}"
    facts = {
        "tvm_kernels": f"{tvm_kernels.__version__}, ABI {exported('abi_version')()}",
        "library": str(library_path()),
        "built with": cuda if build["cuda_version"] else "the CPU back end alone",
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cpu": f"{cpu_name()}, {build['instruction_set']}, {get_num_threads()} threads",
        **({"gpu": f"none: {problem}"} if problem else {}),
        **{f"cuda:{i}": device for i, device in enumerate(devices)},
    }
    if sys.modules.get("torch") is not None:  # tvm_ffi has imported it, if it is installed.
        from ._frameworks.torch_ import describe_eager_path

        facts["PyTorch calls"] = describe_eager_path()
    packages = "apache-tvm-ffi numpy torch jax jax-tvm-ffi cupy-cuda12x cupy-cuda13x"
    return facts | versions(packages.split())


def versions(packages: list[str]) -> dict[str, str]:
    """Of those that are installed. Where there are several, the first is the one in use."""
    found = {
        name: next(iter(importlib.metadata.distributions(name=name)), None) for name in packages
    }
    return {name: distribution.version for name, distribution in found.items() if distribution}
