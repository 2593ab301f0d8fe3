cmake_minimum_required(VERSION 3.21)
project(cloud_edge C CXX)
include(cmake/ros_wheels.cmake)
if(SKBUILD)
  set(PYTHON_INSTALL_DIR "${SKBUILD_PLATLIB_DIR}" CACHE INTERNAL "")
endif()

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(std_msgs REQUIRED)

file(GLOB interfaces CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} msg/*.msg srv/*.srv)
rosidl_generate_interfaces(${PROJECT_NAME} ${interfaces} DEPENDENCIES std_msgs)

function(install_executable name module)
  configure_file(cmake/executable.in executables/${name} @ONLY)
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/executables/${name} DESTINATION lib/${PROJECT_NAME})
endfunction()
install_executable(detector ce_detector.node)
install_executable(detectors ce_detector.node.pool)
install_executable(fusion ce_fusion.node)
install_executable(policy ce_policy.node)
install_executable(source ce_sources.node)
install_executable(cloud ce_pruning.node.cloud)
install_executable(edge ce_pruning.node.edge)
install_executable(uav ce_pruning.node.uav)
install_executable(bridge ce_sim.node.bridge)
install_executable(pilot ce_sim.node.pilot)
install_executable(ce ce_cli.main)
install(DIRECTORY launch config DESTINATION share/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)

if(SKBUILD)
  # pip installs the Python packages itself, but there is no wheel for vision_msgs.
  include(ExternalProject)
  ExternalProject_Add(vision_msgs_compat
    SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/compat/vision_msgs
    CMAKE_ARGS
      -DCMAKE_INSTALL_PREFIX=${SKBUILD_DATA_DIR} -DPYTHON_INSTALL_DIR=${SKBUILD_PLATLIB_DIR}
      -DPython3_EXECUTABLE=${Python3_EXECUTABLE} -DCMAKE_BUILD_TYPE=Release -DBUILD_TESTING=OFF)
else()
  file(GLOB packages RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/src src/ce_*)
  foreach(package IN LISTS packages)
    ament_python_install_package(${package} PACKAGE_DIR src/${package})
  endforeach()
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/executables/ce DESTINATION bin)
endif()

ament_export_dependencies(rosidl_default_runtime)
drop_wheel_builder_includes()
ament_package()
