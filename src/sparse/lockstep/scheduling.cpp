// Writes the programs of program.hpp, which should be read first.
//
// This is as-soon-as-possible scheduling. The slots are visited in an order in which each comes
// after all that it reads, and each records the step from which it is final. A term is ready once
// all its slots are final. A slot's terms are sorted by that step and cut into instructions, and
// each instruction gets the first step at which its terms are ready and the one before it has run:
//
//   a slot's terms are ready at steps    1  1 | 2  2  5  7 | 7  7  7  7
//   its instructions run at steps           1 |          7 |          8    and it is final from 9
//
// Time and memory follow the number of terms, which choose_listed limits.
#include <algorithm>

#include "core/interrupt.hpp"
#include "sparse/lockstep/planning.hpp"

namespace hotloop::sparse {
namespace {

// Listed terms are the fast way to factor, but their number grows with the arithmetic, which can
// far outgrow the factors. A program may list `free_terms`, and `terms_per_off_diagonal` more for
// each off-diagonal. The columns that do not fit use `is_merged`.
constexpr int64_t free_terms = int64_t{1} << 21;
constexpr int64_t terms_per_off_diagonal = 6;

// Starting every leaf of the elimination tree at step 0 would sweep the whole of a large system
// through the cache again and again. Its leaves are staggered instead, so that about this many
// slots start at each step, and a subtree is finished while its slots are still cached. Fewer would
// leave a block's threads without work.
constexpr int32_t slots_per_step = 256;
constexpr int32_t substituted_slots_per_step = 1024;

struct Instruction {
  Term<int32_t> terms[instruction_terms];
  int32_t step = 0;

  Instruction() {
    std::ranges::fill(terms, Term<int32_t>{none, none, none, 0});
    word(target_word) = none;
  }

  int32_t& word(Header header) { return terms[header].header; }
};

class Scheduler {
 public:
  /// A term, and the first step that may apply it.
  struct Pending {
    int32_t ready;
    Term<int32_t> term;
  };

  explicit Scheduler(int32_t slots) : finished_(slots) {}

  /// The first step that may read a slot.
  int32_t finished(int32_t slot) const { return finished_[slot]; }

  /// Keeps a slot's first instruction from coming before this step.
  void hold_back(int32_t slot, int32_t step) { finished_[slot] = max_of(finished_[slot], step); }

  Pending pending(int32_t in_row, int32_t in_column, int32_t diagonal) const {
    return {max_of(finished(diagonal), max_of(finished(in_row), finished(in_column))),
            {in_row, in_column, diagonal, 0}};
  }

  static void sort(std::vector<Pending>& terms) {
    std::ranges::sort(
        terms, {}, [](const Pending& each) { return std::pair(each.ready, each.term.diagonal); });
  }

  /// Adds instructions that apply the terms in this order, and empties `terms`. All get the
  /// `flags`, but only the last gets `is_last`. With that flag there is one even if there are no
  /// terms.
  void add(int32_t target, std::vector<Pending>& terms, int32_t flags) {
    if (terms.empty() && (flags & is_last) == 0) return;
    // The instruction that is not full comes first. The last one then takes as many of the latest
    // terms as it can, so the slot is final as early as possible.
    const auto count = static_cast<int32_t>(terms.size());
    int32_t begin = 0;
    for (int32_t end = (count - 1) % instruction_terms + 1; end <= count;
         end += instruction_terms) {
      Instruction instruction;
      int32_t ready = 0;
      for (int32_t i = begin; i < end; ++i) {
        instruction.terms[i - begin] = terms[i].term;
        ready = max_of(ready, terms[i].ready);
      }
      add(instruction, target, ready, end == count ? flags : flags & ~is_last);
      begin = end;
    }
    terms.clear();
  }

  /// Adds the one instruction of an off-diagonal whose terms are not listed.
  void add_merged(int32_t target, int32_t column, int32_t ready) {
    Instruction instruction;
    instruction.word(column_word) = column;
    add(instruction, target, ready, is_merged);
  }

  /// Sorts the instructions by step, and pads each step to whole bundles. Within a step they stay
  /// in the order in which they were added, so a warp's lanes work on slots that lie close
  /// together.
  BasicProgram<Owned, int32_t> program() const {
    std::vector<int64_t> cursor(steps_ + 1);
    for (const Instruction& instruction : instructions_) ++cursor[instruction.step + 1];
    std::vector<int32_t> step_of;
    for (int32_t step = 0; step < steps_; ++step) {
      cursor[step + 1] = cursor[step] + round_up(cursor[step + 1], bundle_lanes);
      step_of.resize(cursor[step + 1] / bundle_lanes, step);
    }
    step_of.push_back(steps_);

    InstructionBundle<int32_t> empty;
    for (int i = 0; i < instruction_terms; ++i)
      std::ranges::fill(empty.terms[i], Instruction().terms[i]);
    std::vector<InstructionBundle<int32_t>> bundles(step_of.size(), empty);
    for (const Instruction& instruction : instructions_) {
      const int64_t place = cursor[instruction.step]++;
      for (int i = 0; i < instruction_terms; ++i)
        bundles[place / bundle_lanes].terms[i][place % bundle_lanes] = instruction.terms[i];
    }
    return {steps_, static_cast<int32_t>(bundles.size()) - 1, std::move(bundles),
            std::move(step_of)};
  }

 private:
  void add(Instruction instruction, int32_t target, int32_t ready, int32_t flags) {
    const int32_t step = max_of(ready, finished_[target]);
    instruction.word(target_word) = target;
    instruction.step = step;
    instruction.word(flags_word) = flags;
    instructions_.push_back(instruction);
    if (instructions_.size() % 4096 == 0) poll_interrupt();
    finished_[target] = step + 1;
    steps_ = max_of(steps_, step + 1);
  }

  std::vector<int32_t> finished_;
  std::vector<Instruction> instructions_;
  int32_t steps_ = 0;
};

// Chooses the columns whose off-diagonals get listed terms. Those with the fewest terms for each
// off-diagonal come first, so that the allowance spares as many slots as it can from merging.
std::vector<bool> choose_listed(const HostStructure& structure) {
  std::vector<int64_t> terms(structure.n);
  for (int32_t j = 0; j < structure.n; ++j) {
    for (const RowEntry row_entry : row_entries_of(structure, j))
      terms[j] += structure.column_start[row_entry.column + 1] - row_entry.off_diagonal - 1;
  }
  std::vector<int32_t> columns = identity(structure.n);
  std::ranges::sort(columns, {}, [&](int32_t j) {
    return std::pair(
        terms[j] / max_of(structure.column_start[j + 1] - structure.column_start[j], 1), j);
  });
  std::vector<bool> listed(structure.n);
  int64_t allowance = free_terms + terms_per_off_diagonal * structure.off_diagonals;
  for (const int32_t j : columns) {
    allowance -= terms[j];
    listed[j] = allowance >= 0;
  }
  return listed;
}

// A pivot with an empty row is a leaf, and j + column_start[j] slots belong to earlier pivots.
void stagger(const HostStructure& structure, int32_t j, int32_t rate, Scheduler& scheduler) {
  if (!is_narrow(structure.slots()) && row_entries_of(structure, j).empty())
    scheduler.hold_back(j, (j + structure.column_start[j]) / rate);
}

// Diagonal j gets a term from each off-diagonal in row j of L.
void list_row(std::span<const RowEntry> row, int32_t n, const Scheduler& scheduler,
              std::vector<Scheduler::Pending>& terms) {
  for (const auto [column, off_diagonal] : row)
    terms.push_back(scheduler.pending(n + off_diagonal, n + off_diagonal, column));
}

// Goes column by column. To find the terms of column j, it takes each off-diagonal (j, k) of row j,
// and pairs it with each (i, k) below it in column k. That pair is a term of (i, j).
//
// `applied` gets the structure's `row_entries`, in the order in which each diagonal applies them.
BasicProgram<Owned, int32_t> schedule_factor(const HostStructure& structure,
                                             std::vector<RowEntry>& applied) {
  const int32_t n = structure.n;
  const std::vector<bool> listed = choose_listed(structure);
  Scheduler scheduler(structure.slots());
  std::vector<std::vector<Scheduler::Pending>> terms(n);  // By row, within the column at hand.
  std::vector<int32_t> listed_in(n, none);  // For each row, the last column with a slot in it.
  std::vector<int32_t> column_finished(n);
  for (int32_t j = 0; j < n; ++j) {
    stagger(structure, j, slots_per_step, scheduler);
    list_row(row_entries_of(structure, j), n, scheduler, terms[j]);
    Scheduler::sort(terms[j]);
    for (const auto& [_, term] : terms[j]) applied.push_back({term.diagonal, term.in_row - n});
    scheduler.add(j, terms[j], is_last);
    terms[j] = std::vector<Scheduler::Pending>();  // Unlike clear(), this frees the memory.
    // A merged instruction may read any of the columns k, so it waits until all are final.
    int32_t all_ready = 0;
    for (int32_t own = structure.column_start[j]; own < structure.column_start[j + 1]; ++own)
      listed_in[structure.row_of_off_diagonal[own]] = j;
    for (const RowEntry row_entry : row_entries_of(structure, j)) {
      all_ready = max_of(all_ready, column_finished[row_entry.column]);
      for (int32_t below = row_entry.off_diagonal + 1;
           listed[j] && below < structure.column_start[row_entry.column + 1]; ++below) {
        const int32_t i = structure.row_of_off_diagonal[below];
        if (listed_in[i] != j) continue;  // The pattern is torn, and this term is zero.
        terms[i].push_back(
            scheduler.pending(n + below, n + row_entry.off_diagonal, row_entry.column));
      }
    }
    column_finished[j] = scheduler.finished(j);
    for (int32_t off_diagonal = structure.column_start[j];
         off_diagonal < structure.column_start[j + 1]; ++off_diagonal) {
      if (listed[j]) {
        auto& own = terms[structure.row_of_off_diagonal[off_diagonal]];
        Scheduler::sort(own);
        scheduler.add(n + off_diagonal, own, 0);
      } else {
        scheduler.add_merged(n + off_diagonal, j, all_ready);
      }
      column_finished[j] = max_of(column_finished[j], scheduler.finished(n + off_diagonal));
    }
  }
  return scheduler.program();
}

// Writes a program that substitutes, pivot by pivot.
class Substitution {
 public:
  Substitution(const HostStructure& structure, const std::vector<RowEntry>& applied)
      : structure_(structure), applied_(applied), scheduler_(structure.slots()) {}

  // Turns the right-hand side r into v, in place:
  //   v(j) = r(j) - sum of L(j, k) v(k) / D(k) over k < j
  // The terms keep the order that they have in factoring, so v has the same bits either way.
  void forward(int32_t begin, int32_t end) {
    for (int32_t j = begin; j < end; ++j) {
      const auto row = std::span(applied_).first(structure_.row_start[j + 1]);
      if (end - begin == structure_.n)
        stagger(structure_, j, substituted_slots_per_step, scheduler_);
      list_row(row.subspan(structure_.row_start[j]), structure_.n, scheduler_, terms_);
      scheduler_.add(j, terms_, is_forward);
    }
  }

  // Turns v into the solution x, in place:
  //   x(j) = (v(j) - sum of U(j, i) x(i) over i > j) / D(j)
  void backward(int32_t begin, int32_t end) {
    for (int32_t j = end - 1; j >= begin; --j) {
      for (int32_t off_diagonal = structure_.column_start[j];
           off_diagonal < structure_.column_start[j + 1]; ++off_diagonal) {
        const int32_t slot = structure_.n + off_diagonal;
        terms_.push_back(
            scheduler_.pending(slot, slot, structure_.row_of_off_diagonal[off_diagonal]));
      }
      // In global memory, a column is best read in consecutive steps, while it is cached. The term
      // from its parent in the tree, the first, is ready last, so it starts just in time to end
      // there.
      if (!is_narrow(structure_.slots()) && !terms_.empty()) {
        const auto instructions = static_cast<int32_t>(ceil_div(terms_.size(), instruction_terms));
        scheduler_.hold_back(j, terms_[0].ready - instructions + 1);
      }
      Scheduler::sort(terms_);
      scheduler_.add(j, terms_, is_last);
    }
  }

  // A block's couplings come first. A block of one pivot, as all are in a triangular matrix, has no
  // other terms, so the last of those instructions divides by the pivot too.
  void block(const HostLines& lines, int32_t begin, int32_t end) {
    const bool is_single = end == begin + 1;
    for (int32_t j = begin; j < end; ++j) {
      for (int32_t e = lines.coupling_start[j]; e < lines.coupling_start[j + 1]; ++e) {
        const auto [source, other] = lines.couplings[e];
        terms_.push_back({scheduler_.finished(other), {source, source, other, 0}});
      }
      Scheduler::sort(terms_);
      scheduler_.add(j, terms_, is_single ? is_coupling | is_last : is_coupling);
    }
    if (is_single) return;
    forward(begin, end);
    backward(begin, end);
  }

  BasicProgram<Owned, int32_t> program() const { return scheduler_.program(); }

 private:
  const HostStructure& structure_;
  const std::vector<RowEntry>& applied_;
  Scheduler scheduler_;
  std::vector<Scheduler::Pending> terms_;
};

BasicProgram<Owned, std::int16_t> narrowed(const BasicProgram<Owned, int32_t>& wide) {
  const auto cut = [](int32_t value) { return static_cast<std::int16_t>(value); };
  BasicProgram<Owned, std::int16_t> narrow{
      wide.steps, wide.size, Owned<InstructionBundle<std::int16_t>>(wide.bundles.size()),
      wide.step_of};
  for (std::size_t bundle = 0; bundle < wide.bundles.size(); ++bundle) {
    for (int i = 0; i < instruction_terms; ++i) {
      std::ranges::transform(wide.bundles[bundle].terms[i], narrow.bundles[bundle].terms[i],
                             [&](Term<int32_t> term) {
                               return Term<std::int16_t>{cut(term.in_row), cut(term.in_column),
                                                         cut(term.diagonal), cut(term.header)};
                             });
    }
  }
  return narrow;
}

std::vector<int32_t> destinations_of(const HostMatrix& matrix, const HostStructure& structure) {
  std::vector<int32_t> destinations(matrix.nnz, none);
  for (int32_t slot = 0; slot < structure.slots(); ++slot) {
    const auto [lower, upper] = structure.origins[slot];
    if (lower != none) destinations[lower] = 2 * slot;
    if (upper != none) destinations[upper] = 2 * slot + 1;
  }
  return destinations;
}

}  // namespace

HostSchedule schedule(const HostMatrix& matrix, const HostStructure& structure) {
  HostSchedule result;
  std::vector<RowEntry> applied;
  result.wide.factor = schedule_factor(structure, applied);
  const auto written = [&](auto write) {
    Substitution substitution(structure, applied);
    write(substitution);
    return substitution.program();
  };
  if (matrix.blocks == 1) {
    result.wide.forward = written([&](Substitution& each) { each.forward(0, matrix.n); });
    result.wide.backward = written([&](Substitution& each) { each.backward(0, matrix.n); });
  }
  for (int transposed = 0; transposed < 2 && matrix.blocks > 1; ++transposed) {
    result.by_blocks[transposed] = written([&](Substitution& each) {
      for (int32_t taken = 0; taken < matrix.blocks; ++taken) {
        const int32_t block = transposed ? matrix.blocks - 1 - taken : taken;
        each.block(transposed ? matrix.columns : matrix.rows, matrix.block_start[block],
                   matrix.block_start[block + 1]);
      }
    });
  }
  if (is_narrow(structure.slots())) {
    result.narrow = {narrowed(result.wide.factor), narrowed(result.wide.forward),
                     narrowed(result.wide.backward)};
    if (!matrix.is_half) result.destinations = destinations_of(matrix, structure);
  }
  return result;
}

}  // namespace hotloop::sparse
