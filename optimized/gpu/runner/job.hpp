// What wkvlab.hip asks of the program that it has made from a learner's source. That program ends
// with a `main` which lists its kernels, and runs in a process of its own:
//
//   program describe                   prints each kernel's parameters
//   program warp                       prints the number of lanes in a warp
//   program launch KERNEL GX GY GZ BX BY BZ SHARED_BYTES SECONDS REPEATS ARGUMENT...
//
// An argument is "null", "=" and its bytes in hexadecimal, or "@" and the number of an array. Array
// N is the file of that name in the working folder, which starts with a Header.
#pragma once

#include <cxxabi.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <typeinfo>
#include <utility>

namespace wkvlab::runner {

inline constexpr int kMostParameters = 64;

/// The exit statuses by which wkvlab/hip/program.py tells whose failure it was.
inline constexpr int kRunnerFailed = 71, kKernelFailed = 72;

struct Kernel {
  using Function = void (*)();

  template <class... Parameters>
  explicit Kernel(void (*kernel)(Parameters...))
      : function(reinterpret_cast<Function>(kernel)),
        call([](Function function, void** arguments) {
          unpack<Parameters...>(function, arguments, std::index_sequence_for<Parameters...>{});
        }),
        describe([] { (describe_type(typeid(Parameters), sizeof(Parameters)), ...); }) {
    static_assert(sizeof...(Parameters) <= kMostParameters);
  }

  Function function;
  void (*call)(Function, void** arguments);
  void (*describe)();

 private:
  /// Its reads get no hooks, or a late kernel could be stopped here, outside the learner's source.
  template <class... Parameters, std::size_t... kAt>
  __attribute__((no_sanitize_thread)) static void unpack(Function function,
                                                         [[maybe_unused]] void** arguments,
                                                         std::index_sequence<kAt...>) {
    reinterpret_cast<void (*)(Parameters...)>(function)(
        *static_cast<Parameters*>(arguments[kAt])...);
  }

  static void describe_type(const std::type_info& type, std::size_t bytes) {
    std::printf("%zu %s\t", bytes, abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr));
  }
};

using Kernels = std::initializer_list<Kernel>;

/// Returns whether the task was one of the first two.
inline bool describe_if_asked(char** words, Kernels kernels, int (*warp_size)()) {
  if (std::strcmp(words[1], "warp") == 0) return std::printf("%d\n", warp_size()) > 0;
  if (std::strcmp(words[1], "describe") != 0) return false;
  for (const Kernel& kernel : kernels) {
    kernel.describe();
    std::puts("");
  }
  return true;
}

/// The process ends after one job, so nothing here is freed.
struct Job {
  struct Array {
    struct Header {
      std::uint64_t bytes, element_bytes, is_floating, is_writable;
    } header;
    std::FILE* file;
    void* on_device;

    void read(void* to) const { require(std::fread(to, 1, header.bytes, file) == header.bytes); }
    void write(const void* from) const {
      std::fseek(file, sizeof(header), SEEK_SET);
      require(std::fwrite(from, 1, header.bytes, file) == header.bytes && std::fflush(file) == 0);
    }
  };

  Job(char** words, Kernels kernels) {
    char** word = words + 2;
    const auto number = [&] { return static_cast<unsigned>(std::strtoul(*word++, nullptr, 10)); };
    kernel = kernels.begin() + number();
    for (unsigned& size : grid) size = number();
    for (unsigned& size : block) size = number();
    shared_bytes = number();
    seconds = std::strtod(*word++, nullptr);
    repeats = number();
    for (void** argument = arguments; *word != nullptr; ++word) *argument++ = parse(*word);
  }

  const Kernel* kernel;
  unsigned grid[3]{}, block[3]{}, shared_bytes, repeats;
  double seconds;
  Array arrays[kMostParameters]{};  ///< The back end sets `on_device`, at which an argument points.
  int array_count = 0;
  void* arguments[kMostParameters]{};

  static void require(bool succeeded) {
    if (succeeded) return;
    std::perror("the launch's temporary files or memory failed");
    std::_Exit(kRunnerFailed);
  }

 private:
  void* parse(const char* word) {
    if (word[0] == '@') return static_cast<void*>(&open(word + 1).on_device);
    auto* bytes = static_cast<unsigned char*>(std::calloc(std::strlen(word) + sizeof(void*), 1));
    require(bytes != nullptr);
    for (std::size_t i = 0; word[0] == '=' && word[1 + 2 * i] != '\0'; ++i) {
      const char digits[] = {word[1 + 2 * i], word[2 + 2 * i], '\0'};
      bytes[i] = std::strtoul(digits, nullptr, 16);
    }
    return bytes;
  }

  Array& open(const char* name) {
    Array& array = arrays[std::strtol(name, nullptr, 10)];
    if (array.file != nullptr) return array;  // it is passed twice
    ++array_count;
    array.file = std::fopen(name, "r+b");
    require(array.file != nullptr &&
            std::fread(&array.header, sizeof(array.header), 1, array.file) == 1);
    return array;
  }
};

}  // namespace wkvlab::runner
