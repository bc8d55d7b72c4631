# A project of its own, as a user's would be: it finds the installed library.
cmake_minimum_required(VERSION 3.25)
project(hotloop_examples LANGUAGES CXX)

find_package(hotloop REQUIRED)

add_executable(batched_solve batched_solve.cpp)
target_link_libraries(batched_solve PRIVATE hotloop::hotloop)
