#include "harness/stream.hpp"

#include <algorithm>
#include <vector>

#include "core/cuda/runtime.hpp"

namespace hotloop::test {
namespace {

bool allocates(cudaGraph_t graph) {
  std::size_t count = 0;
  gpu::check(cudaGraphGetNodes(graph, nullptr, &count), "counting nodes");
  if (count == 0) return false;
  std::vector<cudaGraphNode_t> nodes(count);
  gpu::check(cudaGraphGetNodes(graph, nodes.data(), &count), "listing nodes");
  return std::ranges::any_of(nodes, [](cudaGraphNode_t node) {
    cudaGraphNodeType type{};
    gpu::check(cudaGraphNodeGetType(node, &type), "reading a node");
    return type == cudaGraphNodeTypeMemAlloc;
  });
}

}  // namespace

Stream test_stream(Device device) {
  static cudaStream_t stream = nullptr;
  if (!device.is_cuda()) return nullptr;
  if (stream == nullptr) {
    const gpu::Scope scope(device.index);
    gpu::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  }
  return stream;
}

bool capture_and_launch(Stream stream, const std::function<void()>& enqueue,
                        const std::function<void()>& before_launch) {
  cudaGraph_t graph = nullptr;
  gpu::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "starting a capture");
  try {
    enqueue();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  gpu::check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  before_launch();
  const bool allocating = allocates(graph);
  cudaGraphExec_t runnable = nullptr;
  gpu::check(cudaGraphInstantiate(&runnable, graph), "instantiating a graph");
  gpu::check(cudaGraphLaunch(runnable, stream), "launching a graph");
  gpu::check(cudaStreamSynchronize(stream), "waiting for a graph");
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
  return allocating;
}

}  // namespace hotloop::test
