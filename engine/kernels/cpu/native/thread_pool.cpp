#include "thread_pool.h"

#include <chrono>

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

}  // namespace

ThreadPool::ThreadPool(int threads) : runs_(threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  announce();
  for (auto& helper : helpers_) helper.join();
}

void ThreadPool::dispatch(Size count, const void* job, Call call) {
  if (count == 1) return call(job, 0, 0);
  job_ = job;
  call_ = call;
  for (int thread = 0; thread < size(); ++thread) {
    runs_[thread].next = count * thread / size();
    runs_[thread].end = count * (thread + 1) / size();
  }
  open_ = true;
  announce();
  work(0);
  // A helper counts itself in before it looks at `open_`, so after this none can still touch the job.
  open_ = false;
  while (!spin([&] { return inside_ == 0; })) {
  }
}

void ThreadPool::work(int thread) {
  for (int offset = 0; offset < size(); ++offset) {
    Run& run = runs_[(thread + offset) % size()];
    for (Size task = run.next++; task < run.end; task = run.next++) call_(job_, task, thread);
  }
}

void ThreadPool::help(int thread) {
  for (std::uint64_t seen = 0;;) {
    await_job_after(seen);
    seen = jobs_;
    if (stopping_) return;
    ++inside_;
    if (open_) work(thread);
    --inside_;
  }
}

void ThreadPool::await_job_after(std::uint64_t seen) {
  const auto arrived = [&] { return jobs_ != seen; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (spin(arrived)) return;
  }
  std::unique_lock lock(mutex_);
  ++asleep_;
  wake_.wait(lock, arrived);
  --asleep_;
}

void ThreadPool::announce() {
  ++jobs_;
  if (asleep_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
}

}  // namespace saltgate
