// Filter and refine for a bank of vectors. exact/filter_refine.cuh explains the method, and the
// prefilter and its error bound are the same. What differs is where a query's lower bound comes
// from, since the k-th best cannot be kept up to date by one atomic maximum.
//
// So the search goes in rounds, each over several times as many slots as all before it:
//
//   slots    |-|-------|----------------------------------------------------|
//   round     0    1                              2
//
//   prefilter   lists the keys that might beat the query's k-th best of the earlier rounds
//   sweep       scores all the round's keys in float32, for a query with too many near ties
//   refine      rescores the most promising first, until none can win, and raises the bar
//
// A pair costs the sweep far less than it costs refining, which reads a key for each. So a round
// that is short beside k is *dense*: all its queries go straight to the sweep. So, as a rule,
// is the first, which has no bar yet to filter by. A small bank may be just one dense round.
//
// Refining takes a block for each query, so a few queries would leave the GPU idle. For those, all
// of it first rescores their whole lists, and the first round lists every key with no prefilter.
//
// The slots are shuffled, so a round that is g times the last lists about g k keys, for any data.
//
// The float16 copies are taken about the bank's centre, so a common offset costs no precision. For
// a query x and a key y, so centred and with error factors fx and fy, the test is one multiply-add:
//
//   dot   x.y + fx fy                  >= the k-th best, less what the centre adds to every key
//   l2    x.y + (fy^2 - |y|^2) / 2     >= (|x|^2 - fx^2 - the k-th distance) / 2
//
// For dot the query is not centred. The second form follows from fx fy <= (fx^2 + fy^2) / 2. Both
// are `sum + weight * term >= height`, with a term for each key, and a Bar for each query.
//
//   survey.cu        what a bank learns of its ties, when it is made
//   index.cu         the copies, and the order of the work
//   bank_tiles.cuh   the prefilter's tiles, and their test
//   sweep.cu         the sweep
//   refine.cu        the refining
#pragma once

#include "match/search/exact/prefilter.cuh"
#include "match/search/index/index.hpp"

namespace hotloop::match {

/// A NaN in either, or in a key's term, fails every test.
struct alignas(8) Bar {
  float weight;
  float height;
};

/// A key on a query's list. Once rescored or swept, it has its similarity and its id instead.
struct alignas(8) Listed {
  float upper;  ///< The left side of its test, which is to be compared with a bar's height.
  int32_t slot;
};

struct QueryInfo {
  double ratio;  ///< From Bank::prepare.
  double slope;  ///< With `intercept`, turns a similarity into a bar's height.
  double intercept;
  uint32_t listed;  ///< In this round, by the prefilter. It counts the keys that did not fit, too.
  uint32_t swept;   ///< The same for the sweep.

  __device__ float height_for(uint64_t kth) const {
    const double height = kth != 0 ? slope * value_of(kth) + intercept : -infinity<double>;
    return is_finite(intercept) ? fmaxf(__double2float_rd(height), -largest<float>)
                                : not_a_number<float>;
  }
};

/// One round, for one group of the queries. Every kernel of it takes this as its argument.
struct BankFilter {
  /// There are fewer rounds than this, since each at least doubles the slots.
  static constexpr int most_rounds = 32;

  IndexSearch job;
  int32_t channel_blocks;
  float rounding;  ///< The relative error of adding up, on tensor cores and in float32.
  uint32_t list_capacity = 0;
  int32_t group_size = 0;  ///< A multiple of the tile's side.

  const float* terms = nullptr;  ///< [slots] The bank's, or NaN for a key that is not allowed.
  float* queries = nullptr;      ///< [group_size, pitch]
  uint4* halves = nullptr;
  Bar* bars = nullptr;
  QueryInfo* infos = nullptr;
  uint64_t* best = nullptr;             ///< [group_size, k] The rankings so far, greatest first.
  Listed* lists = nullptr;              ///< [group_size, list_capacity]
  int32_t* overflowed = nullptr;        ///< [group_size] The queries that are left to the sweep,
  uint32_t* overflow_counts = nullptr;  ///< [most_rounds] and how many there are.

  int64_t first_query = 0;
  int32_t count = 0;  ///< Of the group's queries.
  int32_t round = 0;
  int32_t begin = 0;  ///< The round's slots, in whole slot groups.
  int32_t end = 0;
  bool is_spread = false;  ///< The lists are rescored before they are refined.
  bool is_dense = false;
  uint32_t most_listed = 0;  ///< A query for which the prefilter lists more is swept.

  HOTLOOP_INLINE bool lists_all() const { return is_spread && round == 0; }

  __device__ bool is_swept(const QueryInfo& info) const {
    return is_dense || info.listed > most_listed;
  }
  __device__ int32_t swept_count() const { return is_dense ? count : overflow_counts[round]; }
  __device__ int32_t swept_query(int32_t i) const { return is_dense ? i : __ldg(overflowed + i); }

  /// It is past the capacity only for data that are arranged against the shuffle.
  __device__ uint32_t length_of(const QueryInfo& info) const {
    return lists_all() ? end : is_swept(info) ? info.swept : info.listed;
  }

  __device__ Listed* list_of(int64_t query) const { return lists + query * list_capacity; }
  __device__ const float* query_at(int64_t query) const { return queries + query * job.bank.pitch; }
};

/// Adds four channels to a pair's similarity. The sweep and the refining both sum each channel
/// block in turn and then the blocks in turn, so they agree to the bit.
template <bool Distance>
__device__ void add_quad(float& sum, float4 query, float4 key) {
  const auto one = [&](float a, float b) {
    sum = Distance ? fmaf(-(a - b), a - b, sum) : fmaf(a, b, sum);
  };
  one(query.x, key.x);
  one(query.y, key.y);
  one(query.z, key.z);
  one(query.w, key.w);
}

inline constexpr int most_refining_threads = 512;

/// Both take a bank whose keys are stored, and wait for the GPU. The first sets `most_copies`, and
/// fills `earlier_copies`. The second takes the relative error that splitting would leave.
void count_copies(const Cuda& gpu, Bank& bank);
bool has_tight_clusters(const Cuda& gpu, const Bank& bank, float split_rounding);

void sweep(const Cuda& gpu, const BankFilter& filter);
void refine(const Cuda& gpu, const BankFilter& filter, int threads);

}  // namespace hotloop::match
