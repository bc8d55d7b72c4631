// How a GPU's kernels write a table of scores. With few channels that is most of their work, so a
// pair first takes one formula for all the metrics, with no branch. All that it cannot handle, such
// as a closed or cut patch or an overflow, comes out as NaN or infinite, and is done again with
// care.
#pragma once

#include "match/search/exact/sweeps.cuh"

namespace hotloop::match {

class TableWriter {
 public:
  /// A patch, as the quick formula takes it. A pair's cell is at the sum of their addresses.
  struct alignas(16) Patch {
    uint64_t address;
    float norm;      ///< NaN if it is cut. Unless the metric is cosine, a query's is otherwise 0.
    int32_t exists;  ///< It is 0 in the gaps between a map's rows.
  };

  __device__ explicit TableWriter(const Nearest& job)
      : job_(job),
        similarity_(job.similarity()),
        unscale_(job.unscale()),
        addend_(similarity_.cosine ? similarity_.epsilon : 1) {}

  __device__ Patch query(int32_t position, float norm) const {
    const Point q = job_.query.point(position);
    if (!job_.query.map.holds(q)) return {};
    return {reinterpret_cast<uint64_t>(&job_.cell(q, 0)),
            similarity_.cosine ? uncut(norm) : zero_if_finite(uncut(norm)), 1};
  }

  __device__ Patch key(int32_t position, float norm) const {
    const Point k = job_.key.point(position);
    if (!job_.key.map.holds(k)) return {};
    return key_at(job_.key.map.pixel(k), norm, true);
  }

  __device__ Patch key_at(int32_t pixel, float norm, bool exists) const {
    return {pixel * job_.table.column_stride * sizeof(float), uncut(norm), exists ? 1 : 0};
  }

  /// Returns what it wrote, or 0 if the key does not exist. The query must. A result that is not
  /// finite must be followed by `mend`.
  __device__ float write(float sum, const Patch& query, const Patch& key) const {
    const float reciprocal = gpu::fast_reciprocal(fmaf(query.norm, key.norm, addend_));
    const float value = unscale_(sum * reciprocal * similarity_.weight);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): queries and keys share the type of an address.
    if (key.exists != 0) __stwb(reinterpret_cast<float*>(query.address + key.address), value);
    return key.exists != 0 ? value : 0;
  }

  /// Writes any pair of patches that exist.
  __device__ void mend(float sum, int32_t query_position, int32_t key_position) const {
    const Point q = job_.query.point(query_position), k = job_.key.point(key_position);
    const float query_norm = job_.query.norms[query_position];
    const float key_norm = job_.key.norms[key_position];
    const float value = Nearest::is_cut(query_norm, key_norm)
                            ? job_.cut_similarity(similarity_, sum, q, k)
                            : similarity_(sum, query_norm, key_norm);
    job_.cell(q, job_.key.map.pixel(k)) =
        is_finite(value) ? unscale_(value) : job_.odd_score(sum, query_norm, key_norm, q, k);
  }

 private:
  __device__ static float uncut(float norm) { return norm >= 0 ? norm : not_a_number<float>; }

  const Nearest& job_;
  const Nearest::Similarity similarity_;
  const Nearest::Unscale unscale_;
  const float addend_;
};

}  // namespace hotloop::match
