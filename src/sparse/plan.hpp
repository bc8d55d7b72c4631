// A plan's contents: the schedule, and its copy on each GPU that has asked for one.
#pragma once

#include <map>
#include <mutex>

#include "hotloop/sparse.hpp"
#include "sparse/analysis.hpp"

namespace hotloop::sparse {

struct Plan::State {
  explicit State(HostSchedule schedule);

  /// The schedule with its arrays on a device. The first time on a GPU, it uploads them and waits.
  Schedule on_device(Device device, Stream stream);

  const HostSchedule host;
  const Stats stats;

 private:
  struct Upload {
    Buffer memory;
    Schedule schedule;
  };

  std::mutex mutex_;
  std::map<int, Upload> uploads_;
};

}  // namespace hotloop::sparse
