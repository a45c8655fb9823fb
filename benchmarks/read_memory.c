// Reads memory as fast as one thread can. Which `streams` and `ahead` are best depends on the processor.

#include <stddef.h>
#include <stdint.h>

#ifdef __AVX512F__
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LINE_BYTES 64

typedef uint64_t Vector __attribute__((vector_size(VECTOR_BYTES)));

// Reads `streams` equal parts of `data` side by side, and prefetches `ahead` bytes into the L2 cache.
uint64_t read_memory(const char* data, size_t size, size_t streams, size_t ahead) {
  // An odd number of lines, so that the streams do not all fall into one set of the cache.
  const size_t part = (size / streams / LINE_BYTES - 1) * LINE_BYTES;
  Vector seen = {0};
  for (size_t at = 0; at < part; at += LINE_BYTES) {
    for (size_t stream = 0; stream < streams; stream++) {
      const char* line = data + stream * part + at;
      if (ahead) __builtin_prefetch(line + ahead, 0, 2);
      for (size_t offset = 0; offset < LINE_BYTES; offset += VECTOR_BYTES) seen ^= *(const Vector*)(line + offset);
    }
  }
  uint64_t folded = 0;
  for (size_t lane = 0; lane < VECTOR_BYTES / sizeof folded; lane++) folded ^= seen[lane];
  return folded;
}
