"""A linear layer in int8, with the layer norm before it and the activation or the residual after it.

Weights have a scale for each output, and activations have one for each token. That is read off the token itself, so
there is nothing to calibrate, and a vector does not depend on the other images of its batch.

A few channels are a thousand times the usual size, and would take up the whole range of an int8. So inputs and weights
are both rotated first, which spreads those channels out and leaves the product as it was (QuaRot). The rotation is a
Hadamard transform of 256 channels, which takes eight additions for each and stays in the registers.
"""

import functools
import math
from collections.abc import Callable
from operator import add
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from embedstore.models.kernels.language import F32, I8, I32, Array, Value, Variable, floats, kernel, loop, scratch
from embedstore.models.kernels.tiles import Units, exp, multiply_tile

if TYPE_CHECKING:
    from embedstore.models.engine import Norm

BLOCK = 64  # inputs and outputs must be multiples of this
MOST_ROTATED = 256  # channels that are rotated together
PANEL = 96  # tokens that one task multiplies, so that they stay in the L2 cache
ROWS_A_TASK = 16
# Without these, the channels' common mean would all land in the first output of the rotation.
SIGNS = torch.randint(2, (MOST_ROTATED,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1

# The two forms of GELU differ by less than int8's rounding. Each activation is x * sigmoid(this).
GATES: dict[str, Callable[[Value], Value]] = {
    "gelu": lambda x: x * (x * x * 0.0713548 + 1.5957691),
    "quick_gelu": lambda x: x * 1.702,
}


class Int8Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str, norm: "Norm | None") -> None:
        self._units = units = Units.of_this_cpu()
        self._gate = GATES.get("gelu" if activation.startswith("gelu") else activation)
        weight, self._bias = weight.float(), torch.zeros(len(weight)) if bias is None else bias.float().clone()
        gain, shift = (norm.weight, norm.bias) if norm else (torch.ones(weight.shape[1]), None)
        self._epsilon = norm.epsilon if norm else None
        span = math.gcd(len(gain), MOST_ROTATED)
        self._gain = gain.float() * SIGNS[:span].repeat(len(gain) // span)
        if shift is not None:  # the same for every token, so it need not be rounded
            self._bias += weight @ shift.float()

        rotated = (weight.reshape(-1, span) @ rotation(span)).view(weight.shape)
        peaks = torch.maximum(rotated.amax(1), -rotated.amin(1))
        if not units.vnni:
            peaks = torch.maximum(peaks, (rotated[:, ::2] + rotated[:, 1::2]).abs_().amax(1))
        self._scales = peaks.clamp_(min=1e-12) / 127
        levels = rotated.div_(self._scales[:, None]).round_()
        self._offsets = (levels.sum(1) * -128).int()  # the inputs are unsigned, with 128 for zero
        # [tiles of outputs, inputs / 4, outputs of a tile], with four inputs in each int32: the order of reading
        quads = levels.to(torch.int8).view(torch.int32)
        self._weights = quads.unflatten(0, (-1, _tile(units)[1])).transpose(1, 2).contiguous()

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """[..., inputs] -> [..., outputs], added to `onto` in place if that is given."""
        x, inputs, outputs = x.float().contiguous(), len(self._gain), len(self._bias)
        rows, out = x.numel() // inputs, torch.empty(*x.shape[:-1], outputs) if onto is None else onto
        assert (x.shape[-1], out.numel(), out.dtype) == (inputs, rows * outputs, torch.float32) and out.is_contiguous()
        levels, steps = torch.empty(rows + _tile(self._units)[0], inputs, dtype=torch.uint8), torch.empty(rows)
        _quantise(-(-rows // ROWS_A_TASK), x, self._gain, levels, steps, rows, width=inputs, epsilon=self._epsilon)
        _multiply(
            -(-rows // PANEL) * (outputs // BLOCK),
            *(levels.view(torch.int32), steps, self._weights, self._offsets, self._scales, self._bias, out),
            *(rows, outputs),
            depth=inputs // 4,
            gate=self._gate,
            accumulate=onto is not None,
            units=self._units,
        )
        return out


@functools.cache
def rotation(span: int) -> Tensor:
    """For the weights: what `_quantise` does to the inputs, divided by `span` so that the two cancel."""
    matrix = torch.ones(1, 1)
    while len(matrix) < span:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix * SIGNS[:span, None] / span


def _tile(units: Units) -> tuple[int, int]:
    """The tokens and outputs whose sums fit in the registers."""
    return (6, 64) if units.lanes == 16 else (6, 16) if units.vnni else (4, 16)


def _hadamard(blocks: list[Value]) -> list[Value]:
    if half := len(blocks) // 2:
        pairs = list(zip(_hadamard(blocks[:half]), _hadamard(blocks[half:]), strict=True))
        return [a + b for a, b in pairs] + [a - b for a, b in pairs]
    (block,), lanes = blocks, range(BLOCK)
    for bit in (1, 2, 4, 8, 16, 32):
        block = block * floats([-1 if n & bit else 1 for n in lanes]) + block.shuffled([n ^ bit for n in lanes])
    return [block]


@kernel
def _quantise(
    task: Value, x: Array, gain: Array, levels: Array, steps: Array, rows: Value, *, width: int, epsilon: float | None
) -> None:
    """With an `epsilon`, each row is layer-normalised first."""
    rotated, zero, span = scratch(F32, width), floats([0] * BLOCK), math.gcd(width, MOST_ROTATED)
    for n in loop((rows - task * ROWS_A_TASK).at_most(ROWS_A_TASK)):
        row = task * ROWS_A_TASK + n
        values, total, squares, peak = x + row * width, Variable(zero), Variable(zero), Variable(zero)
        for at in loop(width if epsilon is not None else 0, BLOCK):
            total.value += values[at, BLOCK]
        mean = total.value.reduced(add) / width
        for at in loop(width, span):
            blocks = []
            for offset in range(0, span, BLOCK):
                block = values[at + offset, BLOCK] - mean
                squares.value += block * block
                blocks.append(block * gain[at + offset, BLOCK])
            for k, block in enumerate(_hadamard(blocks)):
                rotated[at + k * BLOCK] = block
                peak.value = peak.value.at_least(block * block)
        step = (peak.value.reduced(Value.at_least).sqrt() / 127.4).at_least(1e-20)
        factor = step.inverse()
        for at in loop(width, BLOCK):
            levels[row * width + at] = (rotated[at, BLOCK] * factor + 128.5).to(I32).to(I8)
        steps[row] = step if epsilon is None else step / (squares.value.reduced(add) / width + epsilon).sqrt()


@kernel
def _multiply(
    task: Value,
    levels: Array,
    steps: Array,
    weights: Array,
    offsets: Array,
    scales: Array,
    bias: Array,
    out: Array,
    rows: Value,
    outputs: Value,
    *,
    depth: int,
    gate: Callable[[Value], Value] | None,
    accumulate: bool,
    units: Units,
) -> None:
    """One PANEL of tokens by one BLOCK of outputs."""
    (height, width), lanes = _tile(units), units.lanes
    top, left = task // (outputs // BLOCK) * PANEL, task % (outputs // BLOCK) * BLOCK
    sums, count = scratch(I32, PANEL * BLOCK), (rows - top).at_most(PANEL)
    for x in loop(BLOCK, width):
        for y in loop(count, height):
            tile = [sums + (y + n) * BLOCK + x for n in range(height)]
            tokens = [levels + (top + y) * depth + n * depth for n in range(height)]
            start = [offsets[left + x + n, lanes] for n in range(0, width, lanes)]
            multiply_tile(tile, tokens, weights + (left + x) * depth, width, depth, start, units.add_int8)
    for y in loop(count):
        for x in loop(BLOCK, 4 * lanes):
            place, span = out + (top + y) * outputs + left + x, (left + x, 4 * lanes)
            result = sums[y * BLOCK + x, 4 * lanes].to(F32) * scales[span] * steps[top + y] + bias[span]
            result = result / (exp(gate(result) * -1.0) + 1.0) if gate else result
            place[0] = result + place[0, 4 * lanes] if accumulate else result
