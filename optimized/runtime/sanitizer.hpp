// Tells AddressSanitizer about memory that we divide up ourselves. Other builds do nothing here.
#pragma once

#include <cstddef>

#if defined(__SANITIZE_ADDRESS__)
#define WKVLAB_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define WKVLAB_ASAN
#endif
#endif
#if defined(WKVLAB_ASAN)
#include <sanitizer/asan_interface.h>
#endif

namespace wkvlab {

#if defined(WKVLAB_ASAN)
inline void forbid_access(const void* at, std::size_t bytes) {
  ASAN_POISON_MEMORY_REGION(at, bytes);
}
inline void allow_access(const void* at, std::size_t bytes) {
  ASAN_UNPOISON_MEMORY_REGION(at, bytes);
}
#else
inline void forbid_access(const void* /*at*/, std::size_t /*bytes*/) {}
inline void allow_access(const void* /*at*/, std::size_t /*bytes*/) {}
#endif

}  // namespace wkvlab
