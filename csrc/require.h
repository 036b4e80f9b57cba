#pragma once

#include <stdexcept>

namespace kernelgate {

// Python gets the problem as a ValueError.
inline void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

}  // namespace kernelgate
