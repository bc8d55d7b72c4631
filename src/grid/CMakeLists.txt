hotloop_sources(
  HOST arguments.cpp branch_power.cpp contingencies.cpp power_flow.cpp
       model/changes.cpp model/forest.cpp model/network.cpp model/tables.cpp
       newton/jacobian.cpp newton/solver.cpp
  CPU teams.cpu.cpp
  CUDA teams.cu)
