// A team is one thread, with one system in each lane of a vector, so every operation of the
// factorisation is a full-width one and nothing is ever shuffled. A thread reuses one block of
// storage for all its teams. Bound by the cache that this block fits in.
#include "core/parallel.hpp"
#include "core/simd/vec.hpp"
#include "sparse/checked_solve.hpp"

namespace hotloop::sparse {
namespace {

constexpr int width = simd::lanes<double>;

class VectorTeam {
 public:
  using Value = simd::Vec<double>;

  VectorTeam(Value* storage, int64_t first, int64_t systems)
      : storage_(storage),
        first_(first),
        count_(static_cast<int>(lesser<int64_t>(width, systems - first))) {}

  Value& operator[](int32_t slot) const { return storage_[slot]; }

  // Lanes past the end of the batch repeat its last system, and write nothing.
  template <class T>
  Value read(const Batched<T>& array, int64_t side, int64_t i) const {
    Value value{};
    for (int lane = 0; lane < width; ++lane)
      value[lane] = array(first_ + lesser(lane, count_ - 1), side, i);
    return value;
  }

  template <class T>
  void write(const Batched<T>& array, int64_t side, int64_t i, Value value) const {
    for (int lane = 0; lane < count_; ++lane)
      array(first_ + lane, side, i) = static_cast<T>(value[lane]);
  }

  template <class Body>
  static void each(int32_t begin, int32_t end, Body body) {
    for (int32_t i = begin; i < end; ++i) body(i);
  }

  template <class Partial, class Finish>
  static void each_sum(int32_t begin, int32_t end, Partial partial, Finish finish) {
    for (int32_t i = begin; i < end; ++i) finish(i, partial(i, Share{0, 1}));
  }

  template <class Body>
  static void once(Body body) {
    body();
  }

  static Value max(Value value) { return value; }
  static bool any(decltype(Value{} < Value{}) condition) { return simd::any(condition); }

 private:
  Value* storage_;
  int64_t first_;
  int count_;
};

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Solve& job, Arena& arena) {
  const int64_t slots = job.schedule.slots();
  const int64_t teams = ceil_div(job.systems, width);
  const int64_t grain = grain_for(slots * simd::vector_bytes);
  auto* const storage =
      arena.take<VectorTeam::Value>(workers_for(cpu.threads, teams, grain) * slots);
  if (arena.sizing()) return;

  parallel_for(cpu.threads, teams, grain, [&](Piece piece) {
    for (int64_t number = piece.begin; number < piece.end; ++number) {
      const VectorTeam team(storage + piece.worker * slots, number * width, job.systems);
      CheckedSolve<VectorTeam>(team, job).run();
    }
  });
}

}  // namespace hotloop::sparse
