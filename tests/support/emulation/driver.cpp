// Calls the kernels where Python cannot: under an emulator, or built against a model of their instructions.
//
// With no argument it prints each instruction set that it finds, with the outcome of its check. Given one, it
// serves calls. A call is a line of an operation and its arguments' count, and then each argument as its size
// and its bytes. The answer is the arguments' bytes again, as the operation left them.
#include <cstdio>
#include <cstdlib>

#include "kernels.h"
#include "self_check.h"

using namespace saltgate;

namespace {

// A tensor, a number as a double, or nothing for a null pointer.
struct Argument {
  template <class T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return static_cast<T>(data);
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(static_cast<int>(*static_cast<double*>(data)));
    } else {
      return static_cast<T>(*static_cast<double*>(data));
    }
  }

  std::size_t size = 0;
  void* data = nullptr;
};

Rows rows_from(Argument* a) { return {Rows::none, a[0], a[1], a[2]}; }
PagedKV cache_from(Argument* a) { return {{a[0], a[1], a[2]}, {a[3], a[4], a[5]}, a[6], a[7], a[8], a[9]}; }
Batch batch_from(Argument* a) { return {a[0], a[0], a[0], a[1], a[2], a[3], a[4], a[5], a[6]}; }
StateBatch state_batch_from(Argument* a) { return {a[0], a[1], a[2], a[3], a[4]}; }

void call(Kernels& kernels, const std::string& name, Argument* a) {
  if (name == "int8") {
    kernels.product(Int8Weights{a[4], a[5], a[6], a[7], a[8], a[9]}, rows_from(a + 1), a[0]);
  } else if (name == "int4") {
    kernels.product(Int4Weights{a[4], a[5], a[6], a[7], a[8]}, rows_from(a + 1), a[0]);
  } else if (name == "mxfp4") {
    kernels.product(Int4Weights{a[4], nullptr, a[6], a[7], a[8], a[5]}, rows_from(a + 1), a[0]);
  } else if (name == "floats") {
    kernels.product(FloatWeights{a[4], a[5], a[6], a[7], a[8]}, rows_from(a + 1), a[0]);
  } else if (name == "rope_and_store") {
    kernels.rope_and_store(a[1], a[2], a[3], a[4], cache_from(a + 5), batch_from(a + 15), a[0]);
  } else if (name == "attention") {
    kernels.attention(a[1], a[22], a[2], cache_from(a + 5), batch_from(a + 15), a[3], a[4], nullptr, a[0]);
  } else if (name == "packed_attention") {
    kernels.packed_attention(a[1], {a[2], a[3]}, {a[4], a[5], a[6]}, a[7], a[8], a[0]);
  } else if (name == "add_rms_norm") {
    kernels.add_rms_norm(a[1], a[2], a[3], a[4], a[5], a[6], a[0]);
  } else if (name == "add_layer_norm") {
    kernels.add_layer_norm(a[1], a[2], {a[3], a[4], a[5]}, a[6], a[7], a[0]);
  } else if (name == "activate") {
    kernels.activate(a[1], a[2], a[3], a[4], a[0]);
  } else if (name == "gate") {
    kernels.gate(a[1], a[2], a[3], a[4], a[5], a[5], a[0]);
  } else if (name == "rope_heads") {
    kernels.rope_heads(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);
  } else if (name == "convolve") {
    kernels.convolve(a[1], a[2], a[3], a[4], a[5], state_batch_from(a + 6), a[0]);
  } else if (name == "delta_rule") {
    kernels.delta_rule(a[1], a[2], a[3], {a[4], a[5], a[6], a[7], a[8]}, state_batch_from(a + 9), a[0]);
  } else if (name == "draw") {
    kernels.draw(a[1], a[2], a[3], a[3], a[4], a[0]);
  } else {
    std::abort();
  }
}

void receive(void* target, std::size_t size) {
  if (std::fread(target, 1, size, stdin) != size) std::abort();
}

void serve(Kernels& kernels) {
  char name[32];
  for (int count; std::scanf("%31s %d%*c", name, &count) == 2; std::fflush(stdout)) {
    Argument arguments[32];
    for (Argument* one = arguments; one < arguments + count; ++one) {
      receive(&one->size, sizeof one->size);
      if (one->size) receive(one->data = std::malloc(one->size), one->size);
    }
    call(kernels, name, arguments);
    for (const Argument& one : arguments) {
      if (one.size) std::fwrite(one.data, 1, one.size, stdout);
      std::free(one.data);
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) {
    Kernels kernels(arguments[1], 1);
    serve(kernels);
    return 0;
  }
  for (const std::string& name : instruction_sets()) {
    std::printf("%s: %s\n", name.c_str(), fault_of(name).value_or("passed").c_str());
  }
}
