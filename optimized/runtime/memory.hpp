// Refuses a call that cannot fit on the host: the system would promise the memory, then kill us.
#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "reference/core/op.hpp"

namespace wkvlab {

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // unlike a string, it is copied without throwing
};

/// The most bytes that this process could get: the memory and swap of the machine or container, or
/// what is left under its limit on address space.
double memory_size();

/// Throws OutOfMemory, which names the op and `what` needs the bytes.
void require_room(const Call& call, std::string_view what, double bytes);

/// About what the reference allocates for a checked call on the host.
double reference_bytes(const Call& call);

}  // namespace wkvlab
