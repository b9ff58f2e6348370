# Chooses what to compile for.

# Sets `result` to `wanted`, or without that to the visible GPUs, or else to 80 and 90. Of these
# defaults only the newest has PTX, which serves all later GPUs. An architecture that `nvcc` does
# not know becomes the PTX of the newest before it that it does.
function(choose_architectures result nvcc wanted)
  if(NOT wanted)
    execute_process(
      COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE capabilities ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" wanted "${capabilities}")
    list(TRANSFORM wanted REPLACE "[.\n]" "")
    list(FILTER wanted EXCLUDE REGEX "^[1-7].$")
    if(NOT wanted)
      set(wanted 80 90)
    endif()
    list(REMOVE_DUPLICATES wanted)
    list(SORT wanted COMPARE NATURAL)
    list(POP_BACK wanted newest)
    list(TRANSFORM wanted APPEND -real)
    list(APPEND wanted ${newest})
  endif()

  execute_process(COMMAND "${nvcc}" --list-gpu-arch
    OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  list(SORT known COMPARE NATURAL)
  set(chosen "")
  foreach(architecture IN LISTS wanted)
    string(REGEX MATCH "^[0-9]+" number "${architecture}")
    if(number AND NOT number IN_LIST known)
      foreach(older IN LISTS known)
        if(older LESS number)
          set(architecture ${older}-virtual)
        endif()
      endforeach()
      message(STATUS "nvcc does not know sm_${number}, which gets ${architecture}")
    endif()
    list(APPEND chosen ${architecture})
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
