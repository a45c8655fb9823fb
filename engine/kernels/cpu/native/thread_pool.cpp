#include "thread_pool.h"

#include <chrono>
#include <stdexcept>

#include "numa.h"

namespace saltgate {
namespace {

// Longer than the gap between two steps, so that helpers sleep only when the engine is idle.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// Spins briefly, and gives the core to anybody else who wants it. Returns whether `done` came true.
template <class Condition>
bool spin(Condition done) {
  for (int round = 0; round < 128; ++round) {
    if (done()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
  return done();
}

std::vector<int> borders_of(int threads, const std::vector<NodeThreads>& nodes) {
  std::vector<int> borders(nodes.size());
  for (std::size_t node = nodes.size(); node-- > 0;) borders[node] = threads -= nodes[node].threads;
  if (threads < 0) throw std::invalid_argument("the nodes have more threads than the pool");
  return borders;
}

}  // namespace

ThreadPool::ThreadPool(int threads, const std::vector<NodeThreads>& nodes)
    : borders_(borders_of(threads, nodes)), stealing_(threads, borders_) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread] { help(thread); });
    const auto reached = std::upper_bound(borders_.begin(), borders_.end(), thread) - borders_.begin();
    if (reached > 0) bind_to_cpus(helpers_.back(), nodes[reached - 1].cpus);
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  wake_helpers();
  for (auto& helper : helpers_) helper.join();
}

std::pair<Size, Size> ThreadPool::node_share(Size item, Size count) const {
  Size start = 0;
  for (const int border : borders_) {
    const Size stop = run_start(count, border, size());
    if (item < stop) return {start, stop};
    start = stop;
  }
  return {start, count};
}

void ThreadPool::dispatch(Size count, const void* job, Stealing::Call call) {
  if (task_counts) task_counts->push_back(count);
  if (count == 0) return;
  if (count == 1) return call(job, 0, 0);
  stealing_.post(count, job, call);
  wake_helpers();
  stealing_.work(0);
  while (!spin([&] { return stealing_.is_finished(); })) {
  }
}

void ThreadPool::help(int thread) {
  for (Size seen = 0; !stopping_; seen = stealing_.work(thread)) await_job_after(seen);
}

void ThreadPool::await_job_after(Size seen) {
  const auto arrived = [&] { return stealing_.tasks_posted() != seen || stopping_; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (spin(arrived)) return;
  }
  std::unique_lock lock(mutex_);
  ++asleep_;
  wake_.wait(lock, arrived);
  --asleep_;
}

void ThreadPool::wake_helpers() {
  if (asleep_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
}

}  // namespace saltgate
