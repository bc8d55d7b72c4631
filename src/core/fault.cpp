#include "core/fault.hpp"

#include <atomic>
#include <cstdio>

#include "core/gpu.hpp"
#include "core/text.hpp"
#include "hotloop/core/error.hpp"
#include "hotloop/core/runtime.hpp"

namespace hotloop {
namespace {

void print_warning(const char* message) { std::fprintf(stderr, "hotloop: %s\n", message); }

std::atomic<void (*)(const char*)> warning_handler{print_warning};

}  // namespace

void throw_fault(const FaultSite& site, int64_t position, int64_t value, int64_t limit) {
  if (site.raise != nullptr) site.raise(site, position, value);
  throw IndexError(text(site.operation, ": ", site.argument, "[", position, "] is ", value,
                        ", out of range for ", limit, " ", site.limit));
}

void warn_of_unreported_fault(int device) {
  if (const char* operation = gpu::take_unreported_fault(device)) {
    const std::string message = text("an earlier ", operation, " on ", Device::cuda(device),
                                     " met a bad value in its data; synchronize() reports it");
    warning_handler.load()(message.c_str());
  }
}

void set_warning_handler(void (*handler)(const char*)) {
  warning_handler = handler != nullptr ? handler : print_warning;
}

void synchronize() { gpu::synchronize(); }

}  // namespace hotloop
