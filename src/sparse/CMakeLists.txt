hotloop_sources(
  HOST factors.cpp plan.cpp solve.cpp
       analysis/analyze.cpp analysis/blocks.cpp analysis/elimination.cpp analysis/graph.cpp
       analysis/layout.cpp analysis/matching.cpp analysis/minimum_degree.cpp analysis/ordering.cpp
       analysis/pairing.cpp analysis/pattern.cpp analysis/repivoting.cpp
       checking/pivoted_lu.cpp checking/recovery.cpp
       frontal/amalgamation.cpp frontal/symbolic.cpp frontal/cpu/tasks.cpp
       lockstep/scheduling.cpp lockstep/symbolic.cpp
  CPU cpu/inspect.cpu.cpp cpu/solve.cpu.cpp frontal/cpu/factor.cpu.cpp frontal/cpu/substitute.cpu.cpp
  CUDA lockstep/inspect.cu lockstep/solve.cu)

if(HOTLOOP_METIS_LIBRARIES)
  hotloop_sources(HOST analysis/dissection.cpp)
else()
  hotloop_sources(HOST analysis/no_dissection.cpp)
endif()
