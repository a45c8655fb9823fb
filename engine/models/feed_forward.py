from torch import Tensor

from engine.kernels.reference import NormedProduct
from engine.models.parts import Parts
from engine.models.plan import Experts, Mlp
from engine.weights.cuts import Cut


def mlp_block(plan: Mlp, parts: Parts, layer: str, norm: str) -> NormedProduct:
    name, hidden, linear = f"{layer}.mlp", parts.plan.hidden_size, parts.weights.linear
    both = {f"{name}.gate_proj": plan.inner, f"{name}.up_proj": plan.inner}
    rows, columns = _cuts(plan, parts)
    gate_up = parts.after_norm(norm, linear(both, hidden, rows, bias=plan.has_bias))
    down = parts.kernels.after_gate(
        linear({f"{name}.down_proj": hidden}, plan.inner, columns, bias=plan.has_bias), plan.activation
    )
    return lambda residual, update: down(gate_up(residual, update))


def experts_block(plan: Experts, parts: Parts, layer: str, norm: str) -> NormedProduct:
    name, hidden, weights = f"{layer}.{plan.module}", parts.plan.hidden_size, parts.weights
    kernels, normed, (gate, up, down) = parts.kernels, parts.norm(norm), plan.matrices
    router = weights.unquantized({f"{name}.gate": plan.count}, hidden)
    experts = [f"{name}.experts.{index}" for index in range(plan.count)]
    rows, columns = _cuts(plan, parts)
    mixture = kernels.mixture(
        [
            weights.linear({f"{one}.{gate}": plan.inner, f"{one}.{up}": plan.inner}, hidden, rows)
            for one in experts
        ],
        [weights.linear({f"{one}.{down}": hidden}, plan.inner, columns) for one in experts],
    )

    def block(residual: Tensor, update: Tensor | None) -> Tensor:
        x = normed(residual, update)
        return mixture(x, kernels.route(router(x), plan.chosen, renormalize=plan.renormalizes))

    return block


def _cuts(plan: Mlp | Experts, parts: Parts) -> tuple[Cut, Cut]:
    """Of gate and up together, and of down."""
    inner = parts.shard.inner(plan.inner)
    return parts.shard.rows(inner, inner), parts.shard.columns(inner)
