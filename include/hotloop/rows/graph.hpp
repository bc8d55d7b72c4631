// Message passing on a graph: reducing rows by an index, and the softmax over each node's edges.
//
// Edge i leads to the row index[i] of the output. The edges may come in any order, and one whose
// index is negative is left out. Nothing is stored for each edge and column, and a node's edges are
// taken in an order that the index alone fixes. Types are as in rows.hpp, and "real" is float64 for
// float64 arrays and float32 for the rest. The backward calls leave it to the forward ones to
// report a bad index.
#pragma once

#include "hotloop/rows.hpp"

namespace hotloop::rows {

/// In `max` and `min` a NaN wins, and each term is rounded to the source's type first.
enum class Reduce : std::uint8_t { sum, mean, max, min };

struct AggregateOptions {
  Reduce reduce = Reduce::sum;
  /// [edges]: the row of the source that each edge takes. By default edge i takes row i.
  std::optional<View> source_ids = {};
  /// [edges], or [edges, heads] to weigh each of `heads` equal parts of a row by itself. They have
  /// the source's type, or are real.
  std::optional<View> weights = {};
  /// Real, and needed for the gradient of all but a sum: how many terms share each result. It is
  /// [size, 1] for `mean`, and like the output for `max` and `min`. The forward call writes it.
  std::optional<MutableView> counts = {};
};

/// out[r] reduces weights[i] * source[source_ids[i]] over the edges whose index is r, or is 0 if
/// there are none. `source` is [any, dim], and `out` is [size, dim] of the same type.
void aggregate(const View& source, const View& index, const MutableView& out,
               const AggregateOptions& options = {}, const Context& context = {});

std::size_t aggregate_workspace(const View& source, const View& index, const MutableView& out,
                                const AggregateOptions& options = {});

/// Those that are wanted, each like the array that it is for.
struct AggregateGradients {
  std::optional<MutableView> source = {};
  std::optional<MutableView> weights = {};
};

/// `upstream` is the gradient of something with respect to `out`, which only `max` and `min` read.
/// Terms that tie share their gradient equally.
void aggregate_backward(const View& source, const View& index, const View& out,
                        const View& upstream, const AggregateGradients& gradients,
                        const AggregateOptions& options = {}, const Context& context = {});

std::size_t aggregate_backward_workspace(const View& source, const View& index, const View& out,
                                         const View& upstream, const AggregateGradients& gradients,
                                         const AggregateOptions& options = {});

/// `scores` and `out` are [edges, heads]. Each column of `out` is the softmax of the scores of the
/// edges that share an index, which is below `size`. An edge that is left out gets 0.
void segment_softmax(const View& scores, const View& index, std::int64_t size,
                     const MutableView& out, const Context& context = {});

/// `gradient` is with respect to the scores, given `upstream`, that with respect to `out`.
void segment_softmax_backward(const View& out, const View& index, std::int64_t size,
                              const View& upstream, const MutableView& gradient,
                              const Context& context = {});

/// For either call: one real for each score and for each node and head, and about 16 bytes for each
/// edge. On the CPU with up to 4 heads, that last is about 40 bytes and 48 more for each head.
std::size_t segment_softmax_workspace(const View& scores, const View& index, std::int64_t size);

}  // namespace hotloop::rows
