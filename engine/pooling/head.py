"""From the states of an input's tokens to its embedding or its score. All of it is in float32."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.devices.copies import upload
from saltgate.engine.pooling.bert import BertConfig
from saltgate.engine.pooling.modules import ActivationName, Classifier, Dense, PoolingMode
from saltgate.engine.pooling.packing import PackedInputs, starts_of
from saltgate.engine.pooling.plan import PoolingPlan, Step
from saltgate.engine.weights.tensors import Tensors

_Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[ActivationName, _Function] = {
    "Identity": lambda x: x,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
}


class Head:
    """The plan's pooling and the steps after it. `tensors` are those of the backbone."""

    def __init__(
        self,
        plan: PoolingPlan,
        checkpoint: Checkpoint,
        tensors: Tensors,
        prompt_length: int,
        device: torch.device,
    ) -> None:
        self._plan = plan
        self._device = device
        self._left_out = 0 if plan.pooling.include_prompt else prompt_length
        self._steps = [self._built(step, checkpoint, tensors) for step in plan.steps]

    def __call__(self, states: Tensor, inputs: PackedInputs) -> Tensor:
        pooled = torch.cat([self._pooled(mode, states, inputs) for mode in self._plan.pooling.modes], dim=1)
        for step in self._steps:
            pooled = step(pooled)
        return pooled[:, : self._plan.dimensions]

    def _pooled(self, mode: PoolingMode, states: Tensor, inputs: PackedInputs) -> Tensor:
        indices = partial(upload, dtype=torch.int64, device=self._device)
        left_out = np.minimum(self._left_out, inputs.lengths - 1)
        if mode in ("cls", "lasttoken"):
            rows = inputs.starts[:-1] + left_out if mode == "cls" else inputs.starts[1:] - 1
            return states.index_select(0, indices(rows)).float()
        counts = inputs.lengths - left_out
        tokens, starts = (
            np.flatnonzero(inputs.positions >= left_out.repeat(inputs.lengths)),
            starts_of(counts)[:-1],
        )
        # A bag is added up in order, so its sum does not depend on the other inputs.
        of_bags = partial(functional.embedding_bag, indices(tokens), states.float(), indices(starts))
        if mode == "max":
            return of_bags(mode="max")
        weights = inputs.positions[tokens] + 1 if mode == "weightedmean" else np.ones(len(tokens))
        totals = np.add.reduceat(weights, starts) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)
        shares = upload(weights / totals.repeat(counts), torch.float32, self._device)
        return of_bags(mode="sum", per_sample_weights=shares)

    def _built(self, step: Step, checkpoint: Checkpoint, tensors: Tensors) -> _Function:
        if isinstance(step, Dense):
            return self._dense(step, Tensors(checkpoint, files=[checkpoint.folder / step.weight_file]))
        if isinstance(step, Classifier):
            return self._classifier(step, tensors)
        return functional.normalize

    def _dense(self, dense: Dense, tensors: Tensors) -> _Function:
        shape, activation = (dense.out_features, dense.in_features), _ACTIVATIONS[dense.activation]
        linear = self._linear(tensors, "linear", shape, bias=dense.bias)
        if not dense.use_residual:
            return lambda x: activation(linear(x))
        is_square = dense.in_features == dense.out_features
        residual = (
            _ACTIVATIONS["Identity"] if is_square else self._linear(tensors, "residual", shape, bias=False)
        )
        return lambda x: activation(linear(x)) + residual(x)

    def _classifier(self, classifier: Classifier, tensors: Tensors) -> _Function:
        config, activation = self._plan.backbone, _ACTIVATIONS[classifier.activation]
        assert isinstance(config, BertConfig)
        names = (
            ("classifier.dense", "classifier.out_proj")
            if config.is_roberta
            else ("pooler.dense", "classifier")
        )
        inner = self._linear(tensors, names[0], (config.hidden_size, config.hidden_size), bias=True)
        score = self._linear(tensors, names[1], (1, config.hidden_size), bias=True)
        return lambda x: activation(score(inner(x).tanh()))

    def _linear(self, tensors: Tensors, layer: str, shape: tuple[int, int], *, bias: bool) -> _Function:
        def read(name: str, *sizes: int) -> Tensor:
            return tensors.read(f"{layer}.{name}", sizes).to(self._device, torch.float32, copy=True)

        weight, added = read("weight", *shape), read("bias", shape[0]) if bias else None
        return lambda x: functional.linear(x, weight, added)
