// The build defines BUILT_name for each instruction set that the compiler knows.
#include "processor.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace saltgate {
namespace {

#if defined(__x86_64__)

// By number, because older compilers lack the names of the newer features.
enum Register { eax, ebx, ecx, edx };

inline bool has_bit(unsigned leaf, unsigned subleaf, Register which, int bit) {
  unsigned values[4] = {};
  __get_cpuid_count(leaf, subleaf, &values[eax], &values[ebx], &values[ecx], &values[edx]);
  return values[which] >> bit & 1;
}

// The compiler's own test also asks whether the operating system saves the registers.
inline bool has_avx2() {
  const bool has_f16c = has_bit(1, 0, ecx, 29);
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
}

inline bool has_avx512_vnni() {
  const bool has_vnni = has_bit(7, 0, ecx, 11);
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && has_vnni;
}

inline bool has_avx512_bf16() { return has_avx512_vnni() && has_bit(7, 1, eax, 5); }

// Linux, from 5.16 on, lets a process use the tiles once it has asked. That covers all of its threads.
inline bool may_use_tiles() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

inline bool has_amx() {
  const bool has_bf16 = has_bit(7, 0, edx, 22), has_tiles = has_bit(7, 0, edx, 24);
  const bool has_int8 = has_bit(7, 0, edx, 25);
  return has_avx512_bf16() && has_tiles && has_bf16 && has_int8 && may_use_tiles();
}

#elif defined(__aarch64__) && defined(__APPLE__)

inline bool has_feature(const char* name) {
  int value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}

inline bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }

inline bool has_i8mm_and_bf16() {
  return has_feature("hw.optional.arm.FEAT_I8MM") && has_feature("hw.optional.arm.FEAT_BF16");
}

#elif defined(__aarch64__) && defined(__linux__)

inline bool has_dotprod() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

inline bool has_i8mm_and_bf16() {
  constexpr unsigned long kI8mm = 1 << 13, kBf16 = 1 << 14;  // older headers lack their names
  return (getauxval(AT_HWCAP2) & kI8mm) && (getauxval(AT_HWCAP2) & kBf16);
}

#endif

}  // namespace

std::vector<NamedSet> supported_sets() {
  std::vector<NamedSet> sets;
#ifdef BUILT_amx
  if (has_amx()) sets.push_back({"amx", amx});
#endif
#ifdef BUILT_avx512_bf16
  if (has_avx512_bf16()) sets.push_back({"avx512_bf16", avx512_bf16});
#endif
#ifdef BUILT_avx512_vnni
  if (has_avx512_vnni()) sets.push_back({"avx512_vnni", avx512_vnni});
#endif
#ifdef BUILT_avx2
  if (has_avx2()) sets.push_back({"avx2", avx2});
#endif
#ifdef BUILT_arm_i8mm
  if (has_dotprod() && has_i8mm_and_bf16()) sets.push_back({"arm_i8mm", arm_i8mm});
#endif
#ifdef BUILT_arm_dotprod
  if (has_dotprod()) sets.push_back({"arm_dotprod", arm_dotprod});
#endif
  sets.push_back({"portable", portable});
  return sets;
}

}  // namespace saltgate
