import math

import torch
from torch import Tensor

from engine.models.config import RopeConfig


def rotation_table(config: RopeConfig, head_size: int, positions: int) -> Tensor:
    """Float32 [positions, head size]: the cosines of each position's angles, then their sines."""
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)
    if config.rope_type == "linear":
        frequencies = frequencies / config.factor
    elif config.rope_type == "llama3":
        # Slow rotations are stretched, fast ones are kept, and those between are blended.
        turns = config.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - config.low_freq_factor) / (config.high_freq_factor - config.low_freq_factor)).clamp(
            0, 1
        )
        frequencies = kept * frequencies + (1 - kept) * frequencies / config.factor
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
