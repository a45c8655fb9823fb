// Which thread does which task of a job, without locks and without a counter that all of them write.
//
// Each thread starts on its own run of the tasks, which keeps its reads sequential. The runs are the leaves
// of a binary tree. A thread that has drained its own goes on to the nearest that have tasks left, and marks
// each branch that it leaves drained, so that the others pass over it with one read.
//
// Tasks are numbered on from job to job. So nothing is reset between jobs, and a thread that wakes with an
// old job in hand finds all of its tasks taken.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <vector>

#include "instruction_set.h"

namespace saltgate {

// Where a thread's run starts, of `count` tasks. The first thread's is never the shorter.
inline Size run_start(Size count, int thread, int threads) {
  return (count * thread + threads - 1) / threads;
}

// `Counter` is std::atomic<Size>, or a test's stand-in that counts the traffic between cores.
template <class Counter>
class WorkStealing {
 public:
  using Call = void (*)(const void* body, Size task, int thread);

  // `borders` are the first thread of each NUMA node. A node's threads make up one branch of the tree.
  WorkStealing(int threads, const std::vector<int>& borders) : runs_(threads), marks_(threads) {
    add_branch(0, threads, borders);
  }

  int threads() const { return static_cast<int>(runs_.size()); }

  // Grows with each job.
  Size tasks_posted() const { return job_.stop.load(); }

  // For thread 0, once the job before is finished.
  void post(Size count, const void* body, Call call) {
    const Size start = tasks_posted();
    job_.body = body;
    job_.call = call;
    job_.start.store(start, std::memory_order_relaxed);
    job_.stop.store(start + count);
  }

  // Does tasks of the latest job until all are taken. Returns `tasks_posted()` as of that job.
  Size work(int thread) {
    // If another job is posted between these two reads, the count is not positive.
    const Size stop = tasks_posted(), start = job_.start.load();
    if (start < stop) drain(0, thread, {start, stop - start, thread});
    return stop;
  }

  // A thread that holds no task cannot delay this.
  bool is_finished() const {
    Size finished = 0;
    for (const Run& run : runs_) finished += run.finished.load();
    return finished == tasks_posted();
  }

 private:
  struct alignas(64) Job {
    Counter start{0}, stop{0};
    const void* body = nullptr;  // these two may be read only by a thread that holds a task
    Call call = nullptr;
  };
  struct alignas(64) Run {
    Counter next{0};      // no task of this run before it is left
    Counter finished{0};  // by this run's thread, from any run
  };
  struct alignas(64) Mark {
    Counter drained_by{0};  // the stop of a job that has no task left in the branch
  };
  // The runs from `low` up to `high`. In `branches_` it is followed by its lower half, then by its upper.
  struct Branch {
    int low, middle, high;
  };
  struct Turn {
    Size start, count;
    int thread;
  };

  void add_branch(int low, int high, const std::vector<int>& borders) {
    const int centre = (low + high) / 2;
    int middle = low;
    for (const int border : borders) {
      const bool is_nearer = middle == low || std::abs(border - centre) < std::abs(middle - centre);
      if (low < border && border < high && is_nearer) middle = border;
    }
    if (middle == low) middle = centre;
    branches_.push_back({low, middle, high});
    if (high - low == 1) return;
    add_branch(low, middle, borders);
    add_branch(middle, high, borders);
  }

  // Begins with the run `first`. In the other half it begins at the same place, so that thieves spread out.
  void drain(int index, int first, const Turn& turn) {
    const auto [low, middle, high] = branches_[index];
    const Size begin = turn.start + run_start(turn.count, low, threads());
    const Size end = turn.start + run_start(turn.count, high, threads()), stop = turn.start + turn.count;
    if (begin == end) return;
    if (high - low == 1) return drain_run(runs_[low], begin, end, turn);

    Counter& mark = marks_[middle].drained_by;
    if (first != turn.thread && mark.load() >= stop) return;
    const int lower = index + 1, upper = index + 2 * (middle - low);
    if (first < middle) {
      drain(lower, first, turn);
      drain(upper, middle + (first - low) % (high - middle), turn);
    } else {
      drain(upper, first, turn);
      drain(lower, low + (first - middle) % (middle - low), turn);
    }
    // A late thread may set a mark back, which only makes others look for themselves. None reads the root's.
    if (index > 0 && mark.load() < stop) mark.store(stop, std::memory_order_relaxed);
  }

  void drain_run(Run& run, Size begin, Size end, const Turn& turn) {
    Counter& finished = runs_[turn.thread].finished;
    for (Size next = run.next.load(), task; (task = std::max(next, begin)) < end;) {
      if (!run.next.compare_exchange_weak(next, task + 1)) continue;
      job_.call(job_.body, task - turn.start, turn.thread);
      finished.store(finished.load() + 1, std::memory_order_release);
      next = run.next.load();
    }
  }

  Job job_;
  std::vector<Run> runs_;
  std::vector<Mark> marks_;  // by the branch's middle, which no two with halves share
  std::vector<Branch> branches_;
};

}  // namespace saltgate
