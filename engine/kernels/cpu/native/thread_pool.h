#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "instruction_set.h"

namespace saltgate {

// Runs numbered tasks on the calling thread and its helpers.
//
// Each thread starts on its own run of tasks, which keeps its reads sequential, and then takes from the
// others' runs. Unlike an OpenMP barrier, nobody waits for a helper whose core an HTTP worker has taken.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(runs_.size()); }

  // Calls `body(task, thread)` once for each task below `count`. For one caller at a time.
  template <class Body>
  void run(Size count, const Body& body) {
    dispatch(count, &body,
             [](const void* job, Size task, int thread) { (*static_cast<const Body*>(job))(task, thread); });
  }

 private:
  using Call = void (*)(const void* job, Size task, int thread);
  struct alignas(64) Run {
    std::atomic<Size> next{0};
    Size end = 0;
  };

  void dispatch(Size count, const void* job, Call call);
  void work(int thread);
  void help(int thread);
  void await_job_after(std::uint64_t seen);
  void announce();

  std::vector<Run> runs_;
  std::vector<std::thread> helpers_;
  const void* job_ = nullptr;
  Call call_ = nullptr;
  std::atomic<std::uint64_t> jobs_{0};
  std::atomic<bool> open_{false}, stopping_{false};
  std::atomic<int> inside_{0}, asleep_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace saltgate
