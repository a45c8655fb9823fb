// The system calls that tie threads and memory to NUMA nodes, which only Linux reports.
// If one is refused, as a container may, the work is only slower.
#pragma once

#include <algorithm>
#include <cstdint>
#include <thread>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace saltgate {

// The kernel's form of a set of CPUs or nodes.
inline std::vector<unsigned long> bit_mask(const std::vector<int>& members) {
  constexpr int kBits = 8 * sizeof(unsigned long);
  std::vector<unsigned long> mask;
  for (const int member : members) {
    mask.resize(std::max<std::size_t>(mask.size(), member / kBits + 1));
    mask[member / kBits] |= 1UL << member % kBits;
  }
  return mask;
}

inline void bind_to_cpus([[maybe_unused]] std::thread& thread,
                         [[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  const auto mask = bit_mask(cpus);
  pthread_setaffinity_np(thread.native_handle(), mask.size() * sizeof mask[0],
                         reinterpret_cast<const cpu_set_t*>(mask.data()));
#endif
}

// The whole pages of this memory will go to the `nodes` in turn, when they are first written.
inline void interleave([[maybe_unused]] std::uintptr_t start, [[maybe_unused]] std::size_t bytes,
                       [[maybe_unused]] const std::vector<int>& nodes) {
#ifdef __linux__
  constexpr long kInterleave = 3;  // MPOL_INTERLEAVE
  const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  const std::uintptr_t first = (start + page - 1) / page * page, stop = (start + bytes) / page * page;
  const auto mask = bit_mask(nodes);
  const std::size_t bits = 8 * mask.size() * sizeof mask[0] + 1;  // the kernel reads one fewer
  if (first < stop) syscall(SYS_mbind, first, stop - first, kInterleave, mask.data(), bits, 0L);
#endif
}

}  // namespace saltgate
