// Reading a list of Python instructions into stages.
#pragma once

#include "tensors.h"

namespace kvfold {

struct Recording {
  // Checks that each instruction's shapes agree with one another.
  explicit Recording(const nb::tuple& instructions);

  std::vector<Stage> stages;
  int64_t capacity = INT32_MAX;  // the rows that every buffer has
};

}  // namespace kvfold
