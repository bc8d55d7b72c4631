// The GPU's tasks, checked without a GPU: none can wait for ever, and nothing is lost or
// overwritten.
#include <bit>
#include <map>
#include <set>

#include "sparse/frontal/planning.hpp"
#include "sparse/symmetric_matrices.hpp"

namespace hotloop::test {
namespace {

using namespace sparse;
using test::Matrix;

template <class Body>
void for_each_schedule(Body body) {
  for (const Kind kind : {Kind::general, Kind::symmetric}) {
    for (const Matrix& matrix : {grid(1, 1), kkt(60), cube(11, kind)}) {
      const Problem problem = read_problem({matrix.indptr.data(), {matrix.n() + 1}},
                                           {matrix.indices.data(), {matrix.nnz()}},
                                           {matrix.values.data(), {matrix.nnz()}}, {.kind = kind});
      const auto analysis =
          analyze_for_gpu(problem, analyze_for_cpu(problem, Engine::frontal), Engine::frontal);
      body(analysis->matrix, analysis->tiles, schedule(analysis->matrix, analysis->tiles));
    }
  }
}

TEST(SparseTiles, EachTaskComesAfterAllThatItWaitsFor) {
  for_each_schedule([](const HostMatrix&, const HostTiles& tiles, const HostTileSchedule& plan) {
    std::set<std::array<int32_t, 3>> started;
    std::map<int32_t, int32_t> children_end;  // For each front, the task after its children's last.
    for (int32_t number = 0; const TileTask& task : plan.tasks) {
      const TiledFront& front = tiles.fronts[task.front];
      const auto has_started = [&](int32_t i, int32_t j) {
        return started.contains({task.front, i, j}) ||
               (tiles.halves == 1 && started.contains({task.front, j, i}));
      };
      const int32_t step = min_of(task.i, task.j);
      for (int32_t k = 0; k < min_of(step, front.pivot_tiles()); ++k)
        ASSERT_TRUE(has_started(task.i, k) && has_started(k, task.j));
      ASSERT_TRUE(task.i == task.j || step >= front.pivot_tiles() || has_started(step, step));
      ASSERT_LE(children_end[task.front], task.earlier_tasks);
      ASSERT_LE(task.earlier_tasks, number);
      ASSERT_TRUE(started.insert({task.front, task.i, task.j}).second);
      children_end[front.parent] = ++number;
    }
  });
}

TEST(SparseTiles, EveryEntryAndEveryRowOfAnUpdateIsAddedOnce) {
  for_each_schedule([](const HostMatrix& matrix, const HostTiles& tiles, const auto& plan) {
    std::set<int32_t> sources;
    for (const TileEntry entry : plan.entries) ASSERT_TRUE(sources.insert(entry.source).second);
    const auto diagonal = std::ranges::count_if(identity(matrix.n), [&](int32_t pivot) {
      return std::ranges::count(entries_of(matrix.rows, pivot), pivot, &Entry::other) > 0;
    });
    const int64_t off_diagonal = matrix.nnz - diagonal - std::ssize(matrix.rows.couplings);
    EXPECT_EQ(std::ssize(sources), diagonal + off_diagonal * tiles.halves / 2);

    int64_t rows = 0;
    for (const RowContribution each : plan.row_contributions) rows += std::popcount(each.mask);
    EXPECT_EQ(rows, std::ssize(tiles.border_pivots));
  });
}

TEST(SparseTiles, UpdatesOfNeighbouringLevelsDoNotOverlap) {
  for_each_schedule([](const HostMatrix&, const HostTiles& tiles, const HostTileSchedule&) {
    const auto end_of = [&](const TiledFront& front) {
      const int64_t square = int64_t{front.border} * front.border;
      return front.update + (tiles.halves == 2 ? square : (square + front.border) / 2);
    };
    for (const TiledFront& a : tiles.fronts) {
      ASSERT_LE(end_of(a), tiles.updates_size);
      for (const TiledFront& b : tiles.fronts) {
        if (&a == &b || magnitude(a.depth - b.depth) > 1 || a.border == 0 || b.border == 0)
          continue;
        ASSERT_TRUE(end_of(a) <= b.update || end_of(b) <= a.update);
      }
    }
  });
}

}  // namespace
}  // namespace hotloop::test
