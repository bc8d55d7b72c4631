hotloop_sources(
  HOST table.cpp bag/backward.cpp bag/bag.cpp experts/experts.cpp graph/aggregate.cpp
    graph/softmax.cpp move/move.cpp route/route.cpp scatter_add/scatter_add.cpp tables/catalog.cpp
    tables/tables.cpp
  CPU convert.cpu.cpp bag/bag.cpu.cpp dots/dots.cpu.cpp experts/experts.cpu.cpp graph/passes.cpu.cpp
    move/move.cpu.cpp scatter_add/narrow.cpu.cpp scatter_add/reduction.cpu.cpp tables/update.cpu.cpp
  CUDA bag/backward.cu bag/bag.cu dots/dots.cu experts/experts.cu graph/passes.cu move/move.cu
    route/route.cu scatter_add/reduction.cu scatter_add/scatter_add.cu tables/update.cu
  HOPPER move/move_hopper.cu)
