// Stands in for native/processor.cpp: the modelled sets, and some that the check must refuse.
#include "processor.h"

#include <csignal>

namespace saltgate {
namespace {

template <class... Arguments>
void do_nothing(Arguments...) {}

// The portable code, but for one entry.
template <auto Entry>
InstructionSet without() {
  InstructionSet set = portable();
  set.*Entry = do_nothing;
  return set;
}

InstructionSet illegal() {
  InstructionSet set = portable();
  set.multiply_float_panel = [](const FloatPanelProduct&) { std::raise(SIGILL); };
  return set;
}

}  // namespace

std::vector<NamedSet> supported_sets() {
  return {{"illegal", illegal},
          {"illegal_too", illegal},
          {"no_int8", without<&InstructionSet::multiply_panels>},
          {"no_attention", without<&InstructionSet::attend>},
          {"amx", amx},
          {"avx512_bf16", avx512_bf16},
          {"portable", portable}};
}

}  // namespace saltgate
