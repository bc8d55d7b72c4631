hotloop_sources(
  HOST map_call.cpp fields/fields.cpp histograms/histogram.cpp histograms/ranks.cpp
       search/exact/nearest.cpp search/index/index.cpp search/local.cpp search/patch_scorer.cpp
  CPU fields/fields.cpu.cpp histograms/histogram.cpu.cpp histograms/ranks.cpu.cpp
      search/exact/nearest.cpu.cpp search/index/index.cpu.cpp search/local.cpu.cpp
  CUDA fields/fields.cu fields/moves.cu histograms/histogram.cu histograms/ranks.cu
       search/exact/diagonals.cu search/exact/filter_refine.cu search/exact/half_maps.cu
       search/exact/nearest.cu search/exact/prefilter.cu search/exact/tiles.cu
       search/exact/unfolded.cu search/index/index.cu search/index/refine.cu
       search/index/survey.cu search/index/sweep.cu search/local.cu
  HOPPER search/exact/prefilter_hopper.cu)
