hotloop_sources(
  HOST c_api.cpp operands.cpp cross_entropy/cross_entropy.cpp head/divergence.cpp head/product.cpp
       head/tokens.cpp router/balance.cpp router/router.cpp shards/shards.cpp
  CPU cross_entropy/cross_entropy.cpu.cpp head/head.cpu.cpp router/balance.cpu.cpp
      router/router.cpu.cpp shards/shards.cpu.cpp
  CUDA cross_entropy/cross_entropy.cu cross_entropy/nll_backward.cu cross_entropy/probabilities.cu cross_entropy/totals.cu
       head/head.cu router/balance.cu router/router.cu shards/shards.cu
  HOPPER cross_entropy/cross_entropy_hopper.cu head/product_hopper.cu)
