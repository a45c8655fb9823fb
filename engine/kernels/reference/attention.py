"""Attention over a paged cache, a sequence at a time. `Kernels.attention` says what it takes."""

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.kernels.layout import AttentionBatch, PagedKV
from saltgate.engine.kernels.reference.cache import gathered


def paged_attention(
    queries: Tensor,
    kv: PagedKV,
    batch: AttentionBatch,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    latent_queries: Tensor | None,
) -> Tensor:
    output = queries.new_empty(*queries.shape[:2], kv.shape.value_size)
    if latent_queries is not None:
        queries = torch.cat([queries, latent_queries.view_as(output)], -1)
    starts, size = batch.query_starts.tolist(), kv.shape.block_size
    for index, length in enumerate(batch.context_lengths.tolist()):
        if not length:
            continue
        tokens = slice(starts[index], starts[index + 1])
        positions, reach = batch.positions[tokens, None], window or length
        first = max(0, length - len(positions) - reach + 1) // size * size
        blocks = batch.block_tables[index, first // size : -(-length // size)]
        keys, values = (
            gathered(heads, blocks)[None, :, : length - first].to(queries.dtype).contiguous()
            for heads in (kv.keys, kv.values)
        )
        if latent_queries is not None:
            keys = torch.cat([keys, values], -1)
        seen = torch.arange(first, length, device=queries.device)
        last = positions if batch.last_visible is None else batch.last_visible[tokens, None]
        visible = (seen <= last) & (seen > positions - reach)
        if sinks is not None:
            keys, values = (functional.pad(one, (0, 0, 0, 1)) for one in (keys, values))
            visible = _with_sinks(visible, sinks).to(queries.dtype)
        attended = functional.scaled_dot_product_attention(
            queries[tokens].transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
        )
        output[tokens] = attended[0].transpose(0, 1)
    return output.flatten(1)


def _with_sinks(visible: Tensor, sinks: Tensor) -> Tensor:
    """A mask [tokens, keys] as terms for each head's scores, with its sink for one more key."""
    terms = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
    return torch.cat([terms, sinks[:, None, None].expand(-1, len(visible), 1)], dim=-1)
