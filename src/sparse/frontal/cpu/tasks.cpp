// Cuts the tree of fronts into tasks that can run side by side, and lays out the updates' memory.
// All of it is fixed here and knows nothing of threads, so their number cannot change a result.
//
//              [ 6 ]                 stage 2     Small fronts near the leaves make whole subtrees
//           [ 4 ]   [ 5 ]            stage 1     into tasks. Near the root each front is a task,
//        /0\ /1\   /2\ /3\           stage 0     and the threads may share it.
#include <algorithm>
#include <numeric>
#include <utility>

#include "sparse/frontal/planning.hpp"

namespace hotloop::sparse {
namespace {

// A task has about this share of the work, and at least this many multiply-adds. Smaller tasks
// balance the threads better, but more updates are then held between stages.
constexpr double task_share = 1.0 / 64;
constexpr double least_task_work = 1e6;

// A subtree with less than this share of a task's work is left to its parent's task.
constexpr double least_branch_share = 1.0 / 8;

// What a column of a strip takes to clear, fill and pass up, in multiply-adds.
constexpr double column_cost = 150;

double work_of(const Front& front) {
  return front.work() + column_cost * static_cast<double>(front.panel_size() + front.update_size());
}

struct Draft {
  Task task = {};
  int32_t stage = 0;
  double divisible_work = 0;
  std::vector<Step> steps = {};
  int64_t stack_tops[2] = {};
};

class TaskPlanner {
 public:
  explicit TaskPlanner(HostFronts& plan)
      : plan_(plan),
        fronts_(plan.fronts),
        count_(static_cast<int32_t>(fronts_.size())),
        task_of_(count_),
        stack_of_(count_) {}

  void run() {
    assign_tasks(cut());
    list_steps();
    place_handed_over();
    publish();
  }

 private:
  // Marks the fronts that end a task, and returns the work that each front's task has up to it.
  std::vector<double> cut() {
    std::vector<double> subtree(count_);
    double total = 0;
    for (int32_t f = 0; f < count_; ++f) {
      subtree[f] += work_of(fronts_[f]);
      (fronts_[f].parent == none ? total : subtree[fronts_[f].parent]) += subtree[f];
    }
    task_work_ = max_of(total * task_share, least_task_work);
    std::vector<double> uncut(count_);
    for (int32_t f = 0; f < count_; ++f) {
      Front& front = fronts_[f];
      uncut[f] += work_of(front);
      if (front.parent == none) continue;
      front.is_handed_over =
          subtree[front.parent] >= task_work_ && uncut[f] >= least_branch_share * task_work_;
      if (!front.is_handed_over) uncut[front.parent] += uncut[f];
    }
    return uncut;
  }

  // Neighbouring roots share a task until it is full, since a matrix may have very many blocks.
  void assign_tasks(const std::vector<double>& uncut) {
    int32_t roots_task = none;
    for (int32_t f = count_ - 1; f >= 0; --f) {
      const Front& front = fronts_[f];
      const bool is_root = front.parent == none;
      stack_of_[f] = is_root ? 0 : 1 - stack_of_[front.parent];
      if (!is_root && !front.is_handed_over) {
        task_of_[f] = task_of_[front.parent];
        continue;
      }
      if (!is_root || roots_task == none || drafts_[roots_task].task.work >= task_work_) {
        if (is_root) roots_task = static_cast<int32_t>(drafts_.size());
        drafts_.emplace_back();
      }
      task_of_[f] = is_root ? roots_task : static_cast<int32_t>(drafts_.size()) - 1;
      drafts_[task_of_[f]].task.work += uncut[f];
    }
  }

  // A parent is opened while its first child's update is held, and outlives it. So one stack cannot
  // hold both, but two can: a front takes the one that its parent does not.
  void list_steps() {
    std::vector<bool> is_open(count_);
    int64_t peaks[2] = {};
    const auto open = [&](int32_t f) {
      if (is_open[f]) return;
      is_open[f] = true;
      Draft& draft = drafts_[task_of_[f]];
      draft.steps.push_back({Step::Action::open, f});
      if (fronts_[f].is_handed_over) return;
      int64_t& top = draft.stack_tops[stack_of_[f]];
      fronts_[f].update = std::exchange(top, top + size_of_update(f));
      peaks[stack_of_[f]] = max_of(peaks[stack_of_[f]], top);
    };
    for (int32_t f = 0; f < count_; ++f) {
      const Front& front = fronts_[f];
      Draft& draft = drafts_[task_of_[f]];
      open(f);
      draft.steps.push_back({Step::Action::eliminate, f});
      if (front.work() >= least_divisible_work) draft.divisible_work += work_of(front);
      if (front.parent == none) continue;
      open(front.parent);
      Draft& above = drafts_[task_of_[front.parent]];
      above.steps.push_back({Step::Action::pass_up, f});
      if (front.is_handed_over) {
        above.stage = max_of(above.stage, draft.stage + 1);
      } else {
        draft.stack_tops[stack_of_[f]] = front.update;
      }
    }
    for (int32_t f = 0; f < count_; ++f) fronts_[f].update += stack_of_[f] * peaks[0];
    plan_.worker_size = peaks[0] + peaks[1];
  }

  // Such an update lasts from its own stage to its parent's. Each takes the first gap that holds
  // it.
  void place_handed_over() {
    const auto stage_of = [&](int32_t f) { return drafts_[task_of_[f]].stage; };
    std::vector<int32_t> handed_over;
    for (int32_t f = 0; f < count_; ++f) {
      if (fronts_[f].is_handed_over) handed_over.push_back(f);
    }
    std::ranges::stable_sort(handed_over, {}, stage_of);
    std::vector<int32_t> held;  // By offset.
    for (const int32_t f : handed_over) {
      std::erase_if(held, [&](int32_t old) { return stage_of(fronts_[old].parent) < stage_of(f); });
      int64_t offset = 0;
      auto next = held.begin();
      for (; next != held.end() && fronts_[*next].update < offset + size_of_update(f); ++next)
        offset = fronts_[*next].update + size_of_update(*next);
      held.insert(next, f);
      fronts_[f].update = offset;
      plan_.handed_over_size = max_of(plan_.handed_over_size, offset + size_of_update(f));
    }
  }

  void publish() {
    std::ranges::stable_sort(
        drafts_, {}, [](const Draft& each) { return std::pair(each.stage, -each.task.work); });
    plan_.stages = drafts_.empty() ? 0 : drafts_.back().stage + 1;
    plan_.stage_start.resize(plan_.stages + 1);
    for (const Draft& draft : drafts_) {
      plan_.tasks.push_back({.first_step = std::ssize(plan_.steps),
                             .steps = std::ssize(draft.steps),
                             .work = draft.task.work,
                             .is_divisible = 2 * draft.divisible_work > draft.task.work});
      plan_.steps.insert(plan_.steps.end(), draft.steps.begin(), draft.steps.end());
      plan_.most_tasks = max_of(plan_.most_tasks, ++plan_.stage_start[draft.stage + 1]);
    }
    std::partial_sum(plan_.stage_start.begin(), plan_.stage_start.end(), plan_.stage_start.begin());
  }

  int64_t size_of_update(int32_t f) const { return plan_.halves * fronts_[f].update_size(); }

  HostFronts& plan_;
  std::vector<Front>& fronts_;
  const int32_t count_;
  double task_work_ = 0;
  std::vector<int32_t> task_of_;
  std::vector<int32_t> stack_of_;
  std::vector<Draft> drafts_;
};

}  // namespace

void plan_tasks(HostFronts& plan) { TaskPlanner(plan).run(); }

}  // namespace hotloop::sparse
