#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "work_stealing.h"

namespace saltgate {

// So many threads, bound to the CPUs of one NUMA node.
struct NodeThreads {
  int threads;
  std::vector<int> cpus;
};

// Runs numbered tasks on the calling thread and its helpers. Unlike at an OpenMP barrier, nobody waits for a
// helper whose core an HTTP worker has taken, unless it is in the middle of a task.
class ThreadPool {
 public:
  // The last threads go to the `nodes`, in order. The caller is never bound: its children would inherit that.
  explicit ThreadPool(int threads, const std::vector<NodeThreads>& nodes = {});
  ~ThreadPool();

  int size() const { return stealing_.threads(); }

  // Calls `body(task, thread)` once for each task below `count`. For one caller at a time.
  template <class Body>
  void run(Size count, const Body& body) {
    dispatch(count, &body,
             [](const void* job, Size task, int thread) { (*static_cast<const Body*>(job))(task, thread); });
  }

  // With `count` items shared out as tasks are: the start and stop of those on the same node as `item`.
  std::pair<Size, Size> node_share(Size item, Size count) const;

  // While there is a list here, each job adds its count of tasks.
  std::optional<std::vector<Size>> task_counts;

 private:
  using Stealing = WorkStealing<std::atomic<Size>>;

  void dispatch(Size count, const void* job, Stealing::Call call);
  void help(int thread);
  void await_job_after(Size seen);
  void wake_helpers();

  const std::vector<int> borders_;  // the first thread of each node
  Stealing stealing_;
  std::vector<std::thread> helpers_;
  std::atomic<bool> stopping_{false};
  std::atomic<int> asleep_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace saltgate
