hotloop_sources(
  HOST factors.cpp plan.cpp solve.cpp
       analysis/analyze.cpp analysis/blocks.cpp analysis/elimination.cpp analysis/gpu_blocks.cpp
       analysis/graph.cpp analysis/layout.cpp analysis/magnitudes.cpp
       analysis/matching.cpp analysis/minimum_degree.cpp analysis/ordering.cpp analysis/pairing.cpp
       analysis/pattern.cpp analysis/repivoting.cpp analysis/tearing.cpp
       checking/pivoted_lu.cpp checking/recovery.cpp
       frontal/amalgamation.cpp frontal/borders.cpp frontal/cpu/symbolic.cpp frontal/cpu/tasks.cpp
       frontal/gpu/layout.cpp frontal/gpu/scheduling.cpp gpu/slices.cpp
       lockstep/scheduling.cpp lockstep/symbolic.cpp planless/planless.cpp
  CPU cpu/inspect.cpu.cpp cpu/solve.cpu.cpp
      frontal/cpu/factor.cpu.cpp frontal/cpu/substitute.cpu.cpp planless/planless.cpu.cpp
  CUDA frontal/gpu/factor.cu gpu/check.cu gpu/inspect.cu gpu/solve.cpp lockstep/fused.cu
       planless/planless.cu)

if(HOTLOOP_METIS_LIBRARIES)
  hotloop_sources(HOST analysis/dissection.cpp)
else()
  hotloop_sources(HOST analysis/no_dissection.cpp)
endif()
