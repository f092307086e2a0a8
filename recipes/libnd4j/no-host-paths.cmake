# libnd4j adds the build machine's own folders to every target, which a sysroot does not stop.
include_guard(GLOBAL)

function(buildkit_drop_host_paths folder)
  get_property(targets DIRECTORY "${folder}" PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    foreach(name INCLUDE_DIRECTORIES INTERFACE_INCLUDE_DIRECTORIES
                 LINK_DIRECTORIES INTERFACE_LINK_DIRECTORIES)
      get_property(paths TARGET ${target} PROPERTY ${name})
      if(paths)
        list(FILTER paths EXCLUDE REGEX "^(/usr(/local)?)?/(include|lib|lib64)/?$")
        set_property(TARGET ${target} PROPERTY ${name} "${paths}")
      endif()
    endforeach()
  endforeach()
  get_property(below DIRECTORY "${folder}" PROPERTY SUBDIRECTORIES)
  foreach(each IN LISTS below)
    buildkit_drop_host_paths("${each}")
  endforeach()
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}"
               CALL buildkit_drop_host_paths "${CMAKE_SOURCE_DIR}")

# config.h is delivered with the library, and would name these folders of the build machine.
set(template "${CMAKE_SOURCE_DIR}/include/config.h.in")
if(EXISTS "${template}")
  file(READ "${template}" original)
  string(REGEX REPLACE "(@|[$][{])(OPENBLAS|FLATBUFFERS)_PATH(@|[}])" "" neutral "${original}")
  if(NOT neutral STREQUAL original)
    file(WRITE "${template}" "${neutral}")
  endif()
endif()
