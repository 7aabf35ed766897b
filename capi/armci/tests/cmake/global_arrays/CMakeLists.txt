# A project that uses ComEx as the CMake build of Global Arrays does. It has no directory `comex`,
# so it builds only if GlobalArraysOnFarspan.cmake stands in for that.
cmake_minimum_required(VERSION 3.18)
project(GlobalArrays C)
find_package(MPI REQUIRED)
add_library(ga $<TARGET_OBJECTS:armci_comex> $<TARGET_OBJECTS:ga_src>)
target_link_libraries(ga PUBLIC MPI::MPI_C)
add_subdirectory(src)
add_subdirectory(comex)
