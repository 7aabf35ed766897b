include_directories(BEFORE ${PROJECT_SOURCE_DIR}/comex/src-armci ${MPI_C_INCLUDE_DIRS})
add_library(ga_src OBJECT world.c)
add_executable(with_ga main.c)
target_link_libraries(with_ga ga)
