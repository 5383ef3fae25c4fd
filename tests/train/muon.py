"""Keller Jordan's Muon method: momentum, with every singular value of the step near 1."""

import torch
from torch import Tensor, nn

# His quintic, which drives any singular value in (0, 1] to about 1 in a few rounds.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
ROUNDS = 5
MOMENTUM = 0.95


def flatten_spectrum(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return flatten_spectrum(matrix.T).T
    x = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float):
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            average = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
            average.lerp_(matrix.grad, 1 - MOMENTUM)
            direction = flatten_spectrum(matrix.grad.lerp(average, MOMENTUM))
            matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
