"""SOAP on the side of a matrix's inputs: Adam in the eigenbasis of its gradients' covariance.

Like Muon, it takes far fewer steps than Adam alone. But Muon's fifteen products a step would cost a CPU more
than the batch itself, and this has two.
"""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_MEMORY = 0.95
_WEIGHT_DECAY = 0.05
_STEPS_A_SAMPLE = 4
_STEPS_A_BASIS = 40


class Soap(nn.Module):
    """One matrix's optimizer. It is a module so that its state is saved and moved with the head's."""

    covariance: Tensor
    basis: Tensor
    momentum: Tensor
    squares: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        inputs = matrix.shape[1]
        self.register_buffer("covariance", torch.zeros(inputs, inputs))
        self.register_buffer("basis", torch.eye(inputs))
        self.register_buffer("momentum", torch.zeros_like(matrix))
        self.register_buffer("squares", torch.zeros_like(matrix))

    @torch.no_grad()
    def update(self, matrix: Tensor, rate: float, step: int) -> None:
        """Moves each row by at most about `rate`. Steps count from 1."""
        gradient = matrix.grad
        assert gradient is not None
        is_early = step in (1, 4, 16)  # the covariance changes fast at first
        if is_early or step % _STEPS_A_SAMPLE == 0:
            self.covariance.addmm_(gradient.T, gradient, beta=_MEMORY)
        if is_early or step % _STEPS_A_BASIS == 0:
            self._renew_basis()
        rotated = gradient @ self.basis
        self.momentum.lerp_(rotated, 1 - _MOMENTUM)
        self.squares.lerp_(rotated.square_(), 1 - _MEMORY)
        direction = self.momentum / self.squares.sqrt().add_(1e-12)
        size = rate * (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step) / len(self.basis) ** 0.5
        matrix.addmm_(direction, self.basis.T, beta=1 - rate * _WEIGHT_DECAY, alpha=-size)

    def _renew_basis(self) -> None:
        basis = torch.linalg.eigh(self.covariance / self.covariance.trace().add(1e-30)).eigenvectors
        change = self.basis.T @ basis
        self.basis, self.momentum, self.squares = (
            basis,
            self.momentum @ change,
            self.squares @ change.square(),
        )
