# Uses the ros-* wheels as the ROS installation. It has no effect if they are not installed.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c
    "from importlib.metadata import distribution; print(distribution('ros-ament-cmake').locate_file('../../..').resolve())"
  OUTPUT_VARIABLE wheels_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(wheels_prefix)
  list(PREPEND CMAKE_PREFIX_PATH "${wheels_prefix}")
  set(ENV{AMENT_PREFIX_PATH} "${wheels_prefix}:$ENV{AMENT_PREFIX_PATH}")
endif()

# The wheels' targets list include directories that exist only on the wheels' build machine.
function(drop_wheel_builder_includes)
  if(NOT wheels_prefix)
    return()
  endif()
  get_directory_property(imported IMPORTED_TARGETS)
  foreach(target IN LISTS imported)
    get_target_property(includes ${target} INTERFACE_INCLUDE_DIRECTORIES)
    if(includes)
      list(FILTER includes EXCLUDE REGEX "^/opt/python/")
      set_property(TARGET ${target} PROPERTY INTERFACE_INCLUDE_DIRECTORIES "${includes}")
    endif()
  endforeach()
endfunction()
