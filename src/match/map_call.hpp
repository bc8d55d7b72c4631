// The front of an operation on maps, any of whose arrays may have a leading batch axis.
//
// An operation is a function that checks its arguments through a MapCall, which shows it one item
// of each, and returns that item's job. core/batch.hpp says how the back ends then run them all.
#pragma once

#include "core/call.hpp"
#include "core/interrupt.hpp"
#include "match/maps.hpp"

namespace hotloop::match {

/// One item of an argument.
struct Item : Argument {
  int64_t number;
  int64_t batch_stride;

  /// See the constructor of Planes. The caller knows whether the array may be written.
  template <class Void = const void>
  Planes<Void> planes(int channel = 0, int row = 1, int column = 2) const {
    Planes<Void> planes({const_cast<void*>(view.data), view.dtype, view.shape, view.strides},
                        channel, row, column);
    planes.first_item = number;
    planes.batch_stride = batch_stride;
    return planes;
  }
};

class MapCall : public Call {
 public:
  explicit MapCall(const char* operation, int64_t item = 0) : Call(operation), item_(item) {}

  /// Takes an argument that has `rank` axes, or a batch axis before them.
  Item item_of(const Argument& argument, int rank, const char* axes);

  /// The size of the batch, once all of the arguments are in.
  int64_t count() const;

 private:
  int64_t item_;
  int64_t count_ = 1;
  const char* counted_ = nullptr;  // The argument that set it.
  const char* single_output_ = nullptr;
};

enum class Types : std::uint8_t { floats, reals, any };

/// Each throws for a wrong type, rank or size.
void check_reals(const Argument& argument);
Extent check_extent(const Call& call, const char* name, Size size);
Map check_map(MapCall& call, const char* name, const View& map, Types types = Types::floats);
MutableMap check_out(MapCall& call, const MutableView& out, const Map& like, Extent extent);
Mask check_mask(MapCall& call, const char* name, const std::optional<View>& mask, Extent extent);
MutableMap write_scores(MapCall& call, const char* name, const MutableView& scores, Extent extent);
Field read_field(MapCall& call, const View& field, Extent key, std::optional<Extent> query = {});
MutableMap write_field(MapCall& call, const char* name, const MutableView& field,
                       std::optional<Extent> query = {});

template <class Make>
struct Batch {
  using Job = std::invoke_result_t<Make, MapCall&>;

  const char* operation;
  const Make& make;
  Job first;
  int64_t count;

  Batch(MapCall& call, const Make& make)
      : operation(call.operation()), make(make), first(make(call)), count(call.count()) {}

  Job operator[](int64_t item) const {
    MapCall call(operation, item);
    return make(call);
  }

  template <class Backend>
  std::size_t bytes_for(const Backend& backend, int items) const {
    Arena sizer;
    sizer.batch = items;
    run_backend(backend, first, sizer);
    return sizer.bytes();
  }
};

/// The threads share out the items if there are many small ones, and otherwise each item in turn. A
/// job that can meet bad data has a `vet`, which throws before any item is written.
template <Isa isa, class Make>
void run(Cpu<isa> cpu, const Batch<Make>& batch, Arena& arena) {
  if (batch.count == 1) return run_backend(cpu, batch.first, arena);
  constexpr std::size_t small_bytes = std::size_t{16} << 20;
  const bool shares =
      batch.count >= int64_t{2} * cpu.threads && batch.bytes_for(Cpu<isa>{1}, 1) <= small_bytes;
  const int workers = shares ? cpu.threads : 1;
  const Cpu<isa> inner{shares ? 1 : cpu.threads};
  const auto bytes = static_cast<int64_t>(batch.bytes_for(inner, 1));
  auto* const memory = arena.take<char>(workers * bytes);
  if (arena.sizing()) return;
  if constexpr (requires { vet(cpu, batch.first); }) {
    for (int64_t item = 0; item < batch.count; ++item) vet(cpu, batch[item]);
  }
  interruptible_for(workers, batch.count, 1, [&](Piece piece) {
    Arena own(memory + piece.worker * bytes);
    run_backend(inner, batch[piece.begin], own);
  });
}

/// A batch goes in several groups only if it is past a grid's limit, or so large that launches do
/// not matter and memory does.
template <class Make>
void run(const Cuda& gpu, const Batch<Make>& batch, Arena& arena) {
  if (batch.count == 1) return run_backend(gpu, batch.first, arena);
  constexpr int64_t most_items = 65535, most_bytes = int64_t{1} << 30;
  const int64_t fitting = most_bytes / max_of(static_cast<int64_t>(batch.bytes_for(gpu, 1)), 1);
  const auto group = static_cast<int>(max_of(min_of(min_of(batch.count, most_items), fitting), 1));
  const int last = static_cast<int>(max_of(batch.count - 1, 0) % group) + 1;
  auto* const memory =
      arena.take<char>(max_of(batch.bytes_for(gpu, group), batch.bytes_for(gpu, last)));
  for (int64_t item = 0; !arena.sizing() && item < batch.count; item += group) {
    Cuda repeated = gpu;
    Arena own(memory);
    repeated.batch = own.batch = item + group < batch.count ? group : last;
    run_backend(repeated, batch[item], own);
  }
}

/// `make(call)` checks the arguments and returns a job.
template <class Make>
void run_batch(const char* operation, const Context& context, const Make& make) {
  MapCall call(operation);
  call.run(context, Batch(call, make));
}

template <class Make>
std::size_t batch_workspace(const char* operation, const Make& make) {
  MapCall call(operation);
  return call.workspace_bytes(Batch(call, make));
}

}  // namespace hotloop::match
