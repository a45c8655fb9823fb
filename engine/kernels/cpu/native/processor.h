// Which of the instruction sets that were built this processor has.
#pragma once

#include <string>
#include <vector>

#include "instruction_set.h"

namespace saltgate {

struct NamedSet {
  std::string name;
  InstructionSet (*entries)();
};

// Fastest first. The last is `portable`.
std::vector<NamedSet> supported_sets();

}  // namespace saltgate
