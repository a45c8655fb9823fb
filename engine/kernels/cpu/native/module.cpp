// Python bindings. Tensors arrive as addresses, which kernels.py has checked: the buffer protocol would cost
// more than a small kernel does, and this way nothing here is linked to torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <mutex>

#include "kernels.h"

namespace nb = nanobind;
using namespace saltgate;

namespace {

using Address = std::uintptr_t;

template <class T = float>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// A Kernels object takes one caller at a time.
struct OneCaller {
  static inline std::mutex mutex;
  std::lock_guard<std::mutex> held{mutex};
};

// The long kernels let go of the interpreter lock, which the threads that move cache blocks need.
using Short = nb::call_guard<OneCaller>;
using Long = nb::call_guard<nb::gil_scoped_release, OneCaller>;

struct Recording {
  std::vector<std::function<void()>> calls;
};

// While it is recording, each call is also kept, with its addresses, to be made again without Python.
struct RecordedKernels : Kernels {
  using Kernels::Kernels;

  template <class Method, class... Arguments>
  void call(Method method, const Arguments&... arguments) {
    const auto bound = [=] { (this->*method)(arguments...); };
    if (recording) recording->calls.push_back(bound);
    bound();
  }

  Recording* recording = nullptr;
};

}  // namespace

NB_MODULE(_native, module) {
  module.attr("PANEL_WIDTH") = kPanelWidth;
  module.def("instruction_sets", instruction_sets);

  nb::enum_<Element>(module, "Element")
      .value("float32", Element::float32)
      .value("float16", Element::float16)
      .value("bfloat16", Element::bfloat16);

  nb::class_<PagedKV>(module, "PagedKV")
      .def("__init__", [](PagedKV* self, Address keys, Address values, Element element, Size kv_heads,
                          Size block_size, Size head_size) {
        new (self) PagedKV{at<void>(keys), at<void>(values), element, kv_heads, block_size, head_size};
      });

  nb::class_<Batch>(module, "Batch")
      .def("__init__", [](Batch* self, Address positions, Address slots, Address query_starts,
                          Address block_tables, Size tokens, Size sequences, Size table_width) {
        using Index = std::int32_t;
        new (self) Batch{at<Index>(positions),
                         at<Index>(slots),
                         at<Index>(query_starts),
                         at<Index>(block_tables),
                         tokens,
                         sequences,
                         table_width};
      });

  nb::class_<PackedWeights>(module, "PackedWeights")
      .def("__init__", [](PackedWeights* self, Address panels, Address scales, Address sums, Size outputs,
                          Size depth) {
        new (self) PackedWeights{at<std::int8_t>(panels), at(scales), at<std::int32_t>(sums), outputs, depth};
      });

  nb::class_<Recording>(module, "Recording").def(nb::init<>());

  nb::class_<RecordedKernels>(module, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def(
          "record_into", [](RecordedKernels& self, Recording* recording) { self.recording = recording; },
          nb::arg().none(), Short())
      .def(
          "replay",
          [](RecordedKernels&, const Recording& recording) {
            for (const auto& call : recording.calls) call();
          },
          Long())
      .def(
          "add_rms_norm",
          [](RecordedKernels& self, Address residual, Address update, Address weight, float epsilon,
             Size rows, Size width, Address output) {
            self.call(&Kernels::add_rms_norm, at(residual), at(update), at(weight), epsilon, rows, width,
                      at(output));
          },
          Short())
      .def(
          "silu_gate",
          [](RecordedKernels& self, Address gate_up, Size rows, Size width, Address output) {
            self.call(&Kernels::silu_gate, at(gate_up), rows, width, at(output));
          },
          Short())
      .def(
          "int8_product",
          [](RecordedKernels& self, const PackedWeights& weights, Address input, Size rows, Address output) {
            self.call(&Kernels::int8_product, weights, at(input), rows, at(output));
          },
          Long())
      .def(
          "bfloat16_product",
          [](RecordedKernels& self, Address panels, Size outputs, Size depth, Address input, Size rows,
             Address output) {
            self.call(&Kernels::bfloat16_product, at<std::uint16_t>(panels), outputs, depth, at(input), rows,
                      at(output));
          },
          Long())
      .def(
          "rope_and_store",
          [](RecordedKernels& self, Address qkv, Address rotations, Size heads, const PagedKV& kv,
             const Batch& batch, Address queries) {
            self.call(&Kernels::rope_and_store, at(qkv), at(rotations), heads, kv, batch, at(queries));
          },
          Short())
      .def(
          "attention",
          [](RecordedKernels& self, Address queries, Size heads, const PagedKV& kv, const Batch& batch,
             float scale, Address output) {
            self.call(&Kernels::attention, at(queries), heads, kv, batch, scale, at(output));
          },
          Long());
}
