// Runs the thread pool's WorkStealing on simulated cores, and counts the cache lines that move between them.
//
// The cores are coroutines that take turns at each atomic operation, so a run repeats exactly. The arguments
// are: threads, tasks in a job, threads on a node, and the schedule. It fails unless each task is done once.
#include <ucontext.h>

#include <bitset>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <unordered_map>

#include "work_stealing.h"

using saltgate::Size;

constexpr int kJobs = 4, kMostThreads = 256, kStackBytes = 1 << 15;

int threads, node_threads, core;
std::string schedule;
Size count, transfers, remote_tasks, early_remote_tasks, most_by_one;
bool is_over;
std::mt19937 dice;
ucontext_t scheduler, cores[kMostThreads];
std::vector<int> times_done, done_by;

void yield() { swapcontext(&cores[core], &scheduler); }

// Each core that holds a copy of a line is a bit. A write takes the line from all the others.
void touch(const void* address, bool writes) {
  static std::unordered_map<std::uintptr_t, std::bitset<kMostThreads>> lines;
  yield();
  auto& holders = lines[reinterpret_cast<std::uintptr_t>(address) / 64];
  transfers += !holders[core] || (writes && holders.count() > 1);
  if (writes) holders.reset();
  holders[core] = true;
}

struct Counter {
  Size load() const { return touch(this, false), value; }
  void store(Size wanted, std::memory_order = {}) { touch(this, true), value = wanted; }
  bool compare_exchange_weak(Size& expected, Size wanted) {
    touch(this, true);
    if (value != expected) return expected = value, false;
    return value = wanted, true;
  }
  Size value;
};

saltgate::WorkStealing<Counter>* stealing;

void require(bool is_so, const char* failure) {
  if (!is_so) std::fputs(failure, stderr), std::exit(1);
}

int owner_of(Size task) { return task * threads / count; }

void do_task(const void*, Size task, int thread) {
  if (owner_of(task) / node_threads != thread / node_threads) {
    ++remote_tasks;
    for (Size other = 0; other < count; ++other) {
      early_remote_tasks += owner_of(other) / node_threads == thread / node_threads && !times_done[other];
    }
  }
  ++times_done[task];
  most_by_one = std::max<Size>(most_by_one, ++done_by[thread]);
  for (int step = 0; step < 40; ++step) yield();
}

void post_jobs() {
  for (int job = 0; job < kJobs; ++job) {
    times_done.assign(count, 0), done_by.assign(threads, 0);
    stealing->post(count, nullptr, do_task);
    stealing->work(0);
    while (!stealing->is_finished()) {
    }
    require(std::count(times_done.begin(), times_done.end(), 1) == count, "a task was not done just once");
  }
  is_over = true;
}

void help() {
  for (Size seen = 0;; seen = stealing->work(core)) {
    while (stealing->tasks_posted() == seen) {
    }
  }
}

// For how many rounds a core is passed over after its turn.
Size pause() {
  if (schedule == "jittery") return dice() % 4;
  if (schedule == "preempted") return dice() % 50 ? 0 : dice() % 2000;
  const bool is_absent = (schedule == "one_absent" && core == threads - 1) || (schedule == "alone" && core) ||
                         (schedule == "half_absent" && core >= threads / 2);
  return is_absent ? INT32_MAX : 0;
}

int main(int, char** arguments) {
  threads = std::stoi(arguments[1]), count = std::stoi(arguments[2]), node_threads = std::stoi(arguments[3]);
  schedule = arguments[4];
  std::vector<int> borders;
  for (int thread = 0; thread < threads; thread += node_threads) borders.push_back(thread);
  saltgate::WorkStealing<Counter> shared(threads, borders);
  stealing = &shared;

  std::vector<char> stacks(threads * kStackBytes);
  for (core = 0; core < threads; ++core) {
    getcontext(&cores[core]);
    cores[core].uc_stack.ss_sp = &stacks[core * kStackBytes], cores[core].uc_stack.ss_size = kStackBytes;
    cores[core].uc_link = &scheduler;
    makecontext(&cores[core], core ? help : post_jobs, 0);
  }
  std::vector<Size> resumes(threads);
  for (Size round = 0; !is_over; ++round) {
    require(round < 1'000'000, "a job never finished");
    for (core = 0; core < threads && !is_over; ++core) {
      if (round < resumes[core]) continue;
      swapcontext(&scheduler, &cores[core]);
      resumes[core] = round + 1 + pause();
    }
  }
  std::printf(R"({"transfers": %ld, "most_by_one": %ld, "remote": %ld, "remote_too_early": %ld})",
              long(transfers / kJobs), long(most_by_one), long(remote_tasks), long(early_remote_tasks));
}
