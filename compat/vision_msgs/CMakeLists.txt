# No wheel carries vision_msgs. These definitions have the type hashes of its release 4.1.1.
cmake_minimum_required(VERSION 3.21)
project(vision_msgs C CXX)
include(../../cmake/ros_wheels.cmake)

find_package(ament_cmake REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(std_msgs REQUIRED)

file(GLOB messages RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} msg/*.msg)
rosidl_generate_interfaces(${PROJECT_NAME} ${messages} DEPENDENCIES geometry_msgs std_msgs)
drop_wheel_builder_includes()
ament_package()
