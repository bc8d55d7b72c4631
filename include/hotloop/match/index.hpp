// The exact k best matches in a bank of vectors that is prepared once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "hotloop/core.hpp"
#include "hotloop/match/local.hpp"

namespace hotloop::match {

inline constexpr int most_neighbours = 256;

/// The results of a search, best first. Their last axis says what k is.
struct Neighbours {
  MutableView scores;  ///< float32 [..., k]
  MutableView ids;     ///< int64 [..., k]
};

struct SearchOptions {
  std::optional<View> allowed = {};  ///< Boolean [M]: the vectors that may be returned.
};

/// A bank of vectors, on the device that they came from. It never changes, so any threads and
/// streams may search it at once, and its copies share their memory.
///
/// Vectors and queries may have any real or integer type, and any strides. They are rounded to
/// float32.
class Index {
 public:
  /// Copies `vectors`, [M, C], with M up to 2^30 and C up to 2^18. That takes 4 bytes for each
  /// value on the CPU. A GPU takes 2 more, or 6 if the vectors are narrow or tightly clustered,
  /// rounded up to a multiple of 128 bytes for each vector. It is waited for.
  ///
  /// The metric is l2, dot or cosine. This cosine has no epsilon, and a zero vector scores 0.
  explicit Index(const View& vectors, Metric metric = Metric::l2, const Context& context = {});

  /// Finds the k best vectors for each of `queries`, [..., C].
  ///
  /// Scored in float64, the i-th is within 5e-6 of the true i-th best, in the sense and with the
  /// limits that `nearest` states, but with 1e-24 in place of 1e-30 for l2. Equal scores go to the
  /// lower id, and identical vectors have equal scores. A query's result does not depend on k or on
  /// the other queries.
  ///
  /// A score that is not finite never wins. Places that are left over get the id -1, and a score of
  /// infinity for l2 or otherwise minus infinity.
  void search(const View& queries, const Neighbours& out, const SearchOptions& options = {},
              const Context& context = {}) const;

  /// Each of the CPU's threads takes up to 192 queries at a time, and needs up to 8 bytes for each
  /// of their values and 24 for each result. A GPU takes the queries in groups: it needs up to
  /// 256 MiB for their candidates, about 6 or 10 bytes for each of their values, and 8 for each
  /// result.
  std::size_t search_workspace(const View& queries, const Neighbours& out,
                               const SearchOptions& options = {}) const;

  /// Writes float32 [M, C]: vectors from which the same index can be made again. For cosine they
  /// have unit length.
  void copy_vectors(const MutableView& out, const Context& context = {}) const;

  std::int64_t size() const;
  std::int64_t width() const;
  Metric metric() const;
  Device device() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace hotloop::match
