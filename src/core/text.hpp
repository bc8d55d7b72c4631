// Builds error messages.
#pragma once

#include <sstream>
#include <string>

namespace hotloop {

template <class... Parts>
[[gnu::cold]] std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

}  // namespace hotloop
