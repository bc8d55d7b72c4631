hotloop_sources(HOST fit.cpp threads.cpp CUDA launch.cpp)
