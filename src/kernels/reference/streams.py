"""The ops of models with several residual streams, in plain torch."""

import torch
from torch import Tensor

from ..ops import SIMILARITY_FLOOR, Mix, StreamWeights


def mix(op: Mix, x: Tensor, weights: Tensor | None) -> Tensor:
    inputs, outputs = op.x.width // op.size, op.out.width // op.size
    weights = (
        x.new_ones(len(x), inputs * outputs) if weights is None else weights[:, op.column :][:, : inputs * outputs]
    )
    return (
        torch.bmm(weights.unflatten(1, (inputs, outputs)).mT, x.unflatten(1, (inputs, op.size))).flatten(1) * op.scale
    )


def stream_weights(op: StreamWeights, x: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    count = op.streams
    y = x * scales[(torch.arange(op.x.width, device=x.device) // count).clamp_max(2)] + biases
    gathering = y[:, :count].sigmoid() + op.eps
    if op.x.width == count:
        return gathering
    matrix = y[:, 2 * count :].unflatten(1, (count, count)).softmax(-1) + op.eps
    for iteration in range(op.iterations):
        if iteration:
            matrix = matrix / (matrix.sum(-1, keepdim=True) + op.eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + op.eps)
    return torch.cat([gathering, 2 * y[:, count : 2 * count].sigmoid(), matrix.flatten(1)], dim=1)


def similarity(x: Tensor, y: Tensor, runs: int) -> Tensor:
    dots = (x * y).unflatten(1, (runs, -1)).sum(-1) * (x.shape[1] // runs) ** -0.5
    return torch.sigmoid(dots.sign() * dots.abs().clamp_min(SIMILARITY_FLOOR).sqrt())
