# The environments and builds of ./run, which sets `python`.

# pip compiles no module here, which would take longer than all else that it does. Those that are
# used get compiled at their first import.
unset PYTHONDONTWRITEBYTECODE

# Prints the requirements under a key of pyproject.toml.
requirements() {
  "$python" - "$@" << 'END'
import functools, sys
from pip._vendor import tomli  # Python 3.10 has no tomllib.
with open("pyproject.toml", "rb") as file:
    project = tomli.load(file)
for key in sys.argv[1:]:
    print(*functools.reduce(dict.get, key.split("."), project), sep="\n")
END
}

# Makes the virtual environment $1 meet the requirements under the keys that follow.
provide() {
  local folder=$1 wanted stamp
  shift
  [[ -x $folder/bin/python ]] || python3 -m venv "$folder"
  wanted=$(requirements "$@")
  stamp=$folder/has-$(sha256sum <<< "$wanted" | cut -c -12)
  [[ -e $stamp ]] && return
  "$folder/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check \
    -r /dev/stdin <<< "$wanted"
  touch "$stamp"
}

install_extras() {
  [[ -n ${PYTHON:-} ]] || provide .venv project.dependencies "${@/#/project.optional-dependencies.}"
}

# Builds in a folder that lasts, one for each set of options, and sets `wheel`. The tools have an
# environment of their own: they include the oldest tvm-ffi, and one release of CUDA.
build_wheel() {
  local keys=(build-system.requires dependency-groups.build) folder
  if [[ -z ${CUDACXX:-} && ! ${TVM_KERNELS_CUDA:-on} =~ ^(0|[Oo][Ff][Ff])$ ]]; then
    keys+=(tool.scikit-build.build.requires)
  fi
  provide build/tools "${keys[@]}"
  folder=build/cmake-$({ build_options; echo "$@"; } | sha256sum | cut -c -8)
  rm -rf "$folder/wheel"
  PATH=$PWD/build/tools/bin:$PATH build/tools/bin/python -m pip wheel --quiet --no-deps \
    --disable-pip-version-check --no-build-isolation -C build-dir="$folder" -w "$folder/wheel" "$@" .
  wheel=$(echo "$folder"/wheel/*.whl)
}

build_options() { env | grep -E '^(TVM_KERNELS_CUDA|CUDA(CXX|FLAGS|HOSTCXX)=|CXX)' | grep -v '=$' | sort || true; }

# It is the one that the library is built against.
use_oldest_tvm_ffi() {
  local oldest
  oldest=$(requirements build-system.requires | grep tvm-ffi)
  [[ -d build/$oldest ]] || "$python" -m pip install --quiet --no-deps --target "build/$oldest" "$oldest"
  export PYTHONPATH=$PWD/build/$oldest${PYTHONPATH:+:$PYTHONPATH}
}

# With these extras.
set_up() {
  [[ -z ${PYTHON:-} ]] || return 0
  install_extras "$@"
  local sources
  sources=$({
    find CMakeLists.txt pyproject.toml cmake csrc include -type f | sort | xargs sha256sum
    build_options
  } | sha256sum)
  [[ $(cat .venv/built 2> /dev/null) != "$sources" ]] || return 0
  echo "Building tvm_kernels. With CUDA, the first time takes some minutes on few cores." >&2
  build_wheel
  "$python" -m pip install --quiet --disable-pip-version-check --no-deps --force-reinstall "$wheel"
  echo "$sources" > .venv/built
}
