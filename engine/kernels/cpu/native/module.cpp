// Python bindings. Tensors arrive as addresses, which kernels.py has checked: the buffer protocol would cost
// more than a small kernel does, and this way nothing here is linked to torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <mutex>

#include "kernels.h"
#include "numa.h"
#include "self_check.h"

namespace nb = nanobind;
using namespace saltgate;

namespace {

using Address = std::uintptr_t;
using Index = std::int32_t;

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
// The order matters: to wait for that lock while holding ours would deadlock with a short kernel.
struct OneCallerBesidePython {
  nb::gil_scoped_release released;
  OneCaller caller;
};

using Short = nb::call_guard<OneCaller>;
using Long = nb::call_guard<OneCallerBesidePython>;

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
  module.def("fault_of", fault_of);
  module.def("interleave", interleave);

  nb::class_<NodeThreads>(module, "NodeThreads")
      .def("__init__", [](NodeThreads* self, int threads, const std::vector<int>& cpus) {
        new (self) NodeThreads{threads, cpus};
      });

  nb::enum_<Element>(module, "Element")
      .value("float32", Element::float32)
      .value("float16", Element::float16)
      .value("bfloat16", Element::bfloat16)
      .value("fp8", Element::fp8)
      .value("int8", Element::int8)
      .value("int4", Element::int4);

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_erf", Activation::gelu_erf)
      .value("sigmoid", Activation::sigmoid);

  nb::class_<Heads>(module, "Heads")
      .def("__init__", [](Heads* self, Address data, Address scales, Element element) {
        new (self) Heads{at<void>(data), at(scales), element};
      });

  nb::class_<PagedKV>(module, "PagedKV")
      .def("__init__", [](PagedKV* self, const Heads& keys, const Heads& values, Size kv_heads,
                          Size block_size, Size head_size, Size latent_size) {
        new (self) PagedKV{keys, values, kv_heads, block_size, head_size, latent_size};
      });

  nb::class_<Batch>(module, "Batch")
      .def("__init__",
           [](Batch* self, Address positions, Address rope_positions, Address last_visible, Address slots,
              Address query_starts, Address block_tables, Size tokens, Size sequences, Size table_width) {
             new (self) Batch{at<Index>(positions),
                              at<Index>(rope_positions),
                              at<Index>(last_visible),
                              at<Index>(slots),
                              at<Index>(query_starts),
                              at<Index>(block_tables),
                              tokens,
                              sequences,
                              table_width};
           });

  nb::class_<StateBatch>(module, "StateBatch")
      .def("__init__", [](StateBatch* self, Address query_starts, Address sources, Address targets,
                          Size tokens, Size sequences) {
        new (self)
            StateBatch{at<Index>(query_starts), at<Index>(sources), at<Index>(targets), tokens, sequences};
      });

  nb::class_<DeltaStates>(module, "DeltaStates")
      .def("__init__",
           [](DeltaStates* self, Address data, Size key_heads, Size heads, Size key_size, Size value_size) {
             new (self) DeltaStates{at(data), key_heads, heads, key_size, value_size};
           });

  nb::class_<RoutingRule>(module, "RoutingRule")
      .def("__init__", [](RoutingRule* self, Size experts, bool is_sigmoid, bool renormalizes, Size groups,
                          Size chosen_groups, Address corrections, Address scales) {
        new (self) RoutingRule{experts,       is_sigmoid,      renormalizes, groups,
                               chosen_groups, at(corrections), at(scales)};
      });

  nb::class_<Routing>(module, "Routing")
      .def("__init__", [](Routing* self, Address experts, Address weights, Size tokens, Size chosen) {
        new (self) Routing{at<Index>(experts), at(weights), tokens, chosen};
      });

  nb::class_<Int8Weights>(module, "Int8Weights")
      .def("__init__",
           [](Int8Weights* self, Address panels, Address scales, Address sums, Size outputs, Size depth) {
             new (self)
                 Int8Weights{at<std::int8_t>(panels), at(scales), at<std::int32_t>(sums), outputs, depth};
           })
      .def("with_biases", [](Int8Weights weights, Address biases) {
        weights.biases = at(biases);
        return weights;
      });

  nb::class_<Int4Weights>(module, "Int4Weights")
      .def("__init__",
           [](Int4Weights* self, Address panels, Address grids, Size outputs, Size depth, Size group) {
             new (self) Int4Weights{at<std::uint8_t>(panels), at<PanelGrid>(grids), outputs, depth, group};
           })
      .def_static("of_mxfp4", [](Address panels, Address exponents, Size outputs, Size depth, Size group) {
        return Int4Weights{at<std::uint8_t>(panels),     nullptr, outputs, depth, group,
                           at<PanelExponents>(exponents)};
      });

  nb::class_<FloatWeights>(module, "FloatWeights")
      .def("__init__",
           [](FloatWeights* self, Address panels, Address scales, Size outputs, Size depth, Size group) {
             new (self) FloatWeights{at<char>(panels), at(scales), outputs, depth, group};
           });

  nb::class_<ExpertMatrix>(module, "ExpertMatrix")
      .def("__init__", [](ExpertMatrix* self, const Weights& weights, Address biases) {
        new (self) ExpertMatrix{weights, at(biases)};
      });

  nb::class_<ClampedSwiglu>(module, "ClampedSwiglu").def(nb::init<float, float>());

  nb::class_<Experts>(module, "Experts")
      .def(nb::init<const std::vector<ExpertMatrix>&, const std::vector<ExpertMatrix>&, ExpertActivation>());

  nb::class_<HeadMatrices>(module, "HeadMatrices")
      .def("__init__", [](HeadMatrices* self, const std::vector<Weights>& weights, Size inputs) {
        new (self) HeadMatrices{weights, inputs};
      });

  nb::class_<Rows>(module, "Rows")
      .def_static("plain",
                  [](Address x, Size count, Size width) {
                    return Rows{Rows::none, at(x), count, width};
                  })
      .def_static("gated",
                  [](Address gate_up, Size count, Size width, Activation activation) {
                    return Rows{Rows::gate, at(gate_up), count, width, nullptr, nullptr, 0, activation};
                  })
      .def_static("normed", [](Address residual, Size count, Size width, Address update, Address weight,
                               float epsilon) {
        return Rows{Rows::norm, at(residual), count, width, at(update), at(weight), epsilon};
      });

  nb::class_<Recording>(module, "Recording").def(nb::init<>());

  nb::class_<RecordedKernels>(module, "Kernels")
      .def(nb::init<const std::string&, int, const std::vector<NodeThreads>&>(), nb::arg(), nb::arg(),
           nb::arg() = std::vector<NodeThreads>{})
      .def(
          "count_tasks",
          [](RecordedKernels& self, const Recording& recording) {
            self.task_counts().emplace();
            for (const auto& call : recording.calls) call();
            return *std::exchange(self.task_counts(), std::nullopt);
          },
          Short())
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
          "add_bias",
          [](RecordedKernels& self, Address x, Address bias, Size rows, Size width) {
            self.call(&Kernels::add_bias, at(x), at(bias), rows, width);
          },
          Short())
      .def(
          "add_and_scale",
          [](RecordedKernels& self, Address residual, Address update, float factor, Size rows, Size width) {
            self.call(&Kernels::add_and_scale, at(residual), at(update), factor, rows, width);
          },
          Short())
      .def(
          "scale_rows",
          [](RecordedKernels& self, Address x, Address factors, Address indices, Size rows, Size width) {
            self.call(&Kernels::scale_rows, at(x), at(factors), at<Index>(indices), rows, width);
          },
          Short())
      .def(
          "copy_columns",
          [](RecordedKernels& self, Address x, Size stride, Size rows, Size width, Address output,
             Size output_stride) {
            self.call(&Kernels::copy_columns, at(x), stride, rows, width, at(output), output_stride);
          },
          Short())
      .def(
          "norm_heads",
          [](RecordedKernels& self, Address x, Address weights, float epsilon, Size rows, Size width,
             Size heads, Size head_size) {
            self.call(&Kernels::norm_heads, at(x), at(weights), epsilon, rows, width, heads, head_size);
          },
          Short())
      .def(
          "gate",
          [](RecordedKernels& self, Address gates, Address values, Activation activation, Size rows,
             Size width, Size stride, Address output) {
            self.call(&Kernels::gate, at(gates), at(values), activation, rows, width, stride, at(output));
          },
          Short())
      .def(
          "product",
          [](RecordedKernels& self, const Weights& weights, const Rows& input, Address output) {
            self.call(&Kernels::product, weights, input, at(output));
          },
          Long())
      .def(
          "rope_and_store",
          [](RecordedKernels& self, Address qkv, Address rotations, Size turned, Size heads,
             const PagedKV& kv, const Batch& batch, Address queries) {
            self.call(&Kernels::rope_and_store, at(qkv), at(rotations), turned, heads, kv, batch,
                      at(queries));
          },
          Short())
      .def(
          "store_latents",
          [](RecordedKernels& self, Address compressed, Address rotations, const PagedKV& kv,
             const Batch& batch) {
            self.call(&Kernels::store_latents, at(compressed), at(rotations), kv, batch);
          },
          Short())
      .def(
          "head_product",
          [](RecordedKernels& self, const HeadMatrices& matrices, Address input, Size rows, Address output) {
            self.call(&Kernels::head_product, &matrices, at(input), rows, at(output));
          },
          Long())
      .def(
          "rope_queries",
          [](RecordedKernels& self, Address x, Address rotations, Size turned, Size heads, const PagedKV& kv,
             const Batch& batch, Address queries) {
            self.call(&Kernels::rope_queries, at(x), at(rotations), turned, heads, kv, batch, at(queries));
          },
          Short())
      .def(
          "attention",
          [](RecordedKernels& self, Address queries, Address latent_queries, Size heads, const PagedKV& kv,
             const Batch& batch, float scale, Size window, Address sinks, Address output) {
            self.call(&Kernels::attention, at(queries), at(latent_queries), heads, kv, batch, scale, window,
                      at(sinks), at(output));
          },
          Long())
      .def(
          "add_layer_norm",
          [](RecordedKernels& self, Address residual, Address update, Address weight, Address bias,
             float epsilon, Size rows, Size width, Address output) {
            const LayerNorm norm = {at(weight), at(bias), epsilon};
            self.call(&Kernels::add_layer_norm, at(residual), at(update), norm, rows, width, at(output));
          },
          Short())
      .def(
          "activate",
          [](RecordedKernels& self, Address x, Activation activation, Size rows, Size width, Address output) {
            self.call(&Kernels::activate, at(x), activation, rows, width, at(output));
          },
          Short())
      .def(
          "rope_heads",
          [](RecordedKernels& self, Address x, Address rotations, Size turned, Size rows, Size width,
             Size heads, Size head_size) {
            self.call(&Kernels::rope_heads, at(x), at(rotations), turned, rows, width, heads, head_size);
          },
          Short())
      .def(
          "mlp",
          [](RecordedKernels& self, const Weights& up, Activation activation, const Weights& down,
             const Rows& input,
             Address output) { self.call(&Kernels::mlp, up, activation, down, input, at(output)); },
          Long())
      .def(
          "packed_attention",
          [](RecordedKernels& self, Address qkv, Address starts, Size sequences, Size heads, Size kv_heads,
             Size head_size, float scale, bool is_causal, Address output) {
            self.call(&Kernels::packed_attention, at(qkv), PackedBatch{at<Index>(starts), sequences},
                      HeadShape{heads, kv_heads, head_size}, scale, is_causal, at(output));
          },
          Long())
      .def(
          "route",
          [](RecordedKernels& self, Address logits, const RoutingRule& rule, const Routing& routing) {
            self.call(&Kernels::route, at(logits), rule, routing);
          },
          Short())
      .def(
          "add_gated",
          [](RecordedKernels& self, Address total, Address x, Address logits, Size rows, Size width) {
            self.call(&Kernels::add_gated, at(total), at(x), at(logits), rows, width);
          },
          Short())
      .def(
          "count_experts",
          [](RecordedKernels& self, const Routing& routing, Size count, Address counters) {
            self.call(&Kernels::count_experts, routing, count, at<std::int64_t>(counters));
          },
          Short())
      .def(
          "mix",
          [](RecordedKernels& self, const Experts& experts, Address input, const Routing& routing,
             Address output) { self.call(&Kernels::mix, &experts, at(input), routing, at(output)); },
          Long())
      .def(
          "convolve",
          [](RecordedKernels& self, Address input, Address taps, Size tap_count, Size channels,
             Address history, const StateBatch& batch, Address output) {
            self.call(&Kernels::convolve, at(input), at(taps), tap_count, channels, at(history), batch,
                      at(output));
          },
          Long())
      .def(
          "delta_rule",
          [](RecordedKernels& self, Address qkv, Address rates, Address decays, const DeltaStates& states,
             const StateBatch& batch, Address output) {
            self.call(&Kernels::delta_rule, at(qkv), at(rates), at(decays), states, batch, at(output));
          },
          Long())
      .def(
          "draw",
          [](RecordedKernels& self, Address logits, Size rows, Size stride, Size size, Address draws,
             Address tokens) {
            self.call(&Kernels::draw, at(logits), rows, stride, size, at<Draw>(draws),
                      at<std::int32_t>(tokens));
          },
          Long());
}
