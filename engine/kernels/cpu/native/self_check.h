// A check of a few milliseconds, before an instruction set is used. A compiler can get rare instructions
// wrong, and a virtual machine can announce instructions that it does not have.
#pragma once

#include <optional>
#include <string>

namespace saltgate {

// What is wrong with the set's products or attention, going by the portable code. For one caller at a time.
std::optional<std::string> fault_of(const std::string& instruction_set);

}  // namespace saltgate
