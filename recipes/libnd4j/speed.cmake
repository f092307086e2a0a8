# The level of optimisation, and a precompiled header for the definitions of ops.
include_guard(GLOBAL)

function(buildkit_speed_up_libnd4j)
  if(NOT TARGET samediff_obj)
    return()
  endif()
  # libnd4j overwrites CMAKE_CXX_FLAGS_RELEASE, but a target's options come after that.
  target_compile_options(samediff_obj PRIVATE -O${OPTIMISATION})
  if(NOT BUILDKIT_TUNING)
    return()
  endif()
  include("${BUILDKIT_TUNING}")

  # Only for files that read the header anyway, and define nothing ahead of it.
  set(header ops/declarable/CustomOperations.h)
  buildkit_sources(sources samediff_obj)
  set(others ${sources})
  list(FILTER sources INCLUDE REGEX "/ops/declarable/generic/.*[.]cpp$")
  set(used FALSE)
  foreach(source IN LISTS sources)
    file(STRINGS "${source}" first LIMIT_COUNT 1 REGEX "^ *# *(define|undef|include *[<\"]${header})")
    if(first MATCHES "include")
      list(REMOVE_ITEM others "${source}")
      set(used TRUE)
    endif()
  endforeach()
  if(NOT used)
    return()
  endif()
  buildkit_precompile(buildkit_ops LIKE samediff_obj TARGETS "^samediff_obj$" WITHOUT "^$"
                      HEADERS ${header})
  set_property(SOURCE ${others} TARGET_DIRECTORY samediff_obj PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  target_compile_options(samediff_obj PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-error=date-time>)

  # libnd4j keeps most flags in the variables of the target's folder.
  get_property(folder TARGET samediff_obj PROPERTY SOURCE_DIR)
  get_directory_property(flags DIRECTORY "${folder}" DEFINITION CMAKE_CXX_FLAGS)
  get_directory_property(release DIRECTORY "${folder}" DEFINITION CMAKE_CXX_FLAGS_RELEASE)
  get_directory_property(definitions DIRECTORY "${folder}" COMPILE_DEFINITIONS)
  set_property(TARGET buildkit_ops PROPERTY COMPILE_FLAGS "${flags} ${release}")
  target_compile_definitions(buildkit_ops PRIVATE ${definitions})
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL buildkit_speed_up_libnd4j)
