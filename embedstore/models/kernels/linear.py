"""Computes a linear layer in int8, with the layer norm before it and the activation or the residual after it.

Weights have a scale for each output, and activations have one for each token. That is read off the token itself, so
there is nothing to calibrate, and a vector does not depend on the other images of its batch.

A few channels are a thousand times the usual size, and would take up the whole range of an int8. So inputs and weights
are both rotated first, which spreads those channels out and leaves the product as it was (QuaRot). The rotation is a
Hadamard transform of 256 channels, which takes eight additions for each and stays in the registers.

Everything from `_hadamard` down is in the kernel language of `language.py`.
"""

import functools
import math
from collections.abc import Callable
from operator import add

import torch
from torch import Tensor

from embedstore.models.kernels.language import F32, I8, I32, Array, Value, Variable, floats, kernel, loop, scratch
from embedstore.models.kernels.tiles import VectorUnits, exp, multiply_tile
from embedstore.models.layer_norm import Norm

BLOCK = 64  # inputs and outputs must be multiples of this
MAX_ROTATED = 256  # channels that are rotated together
PANEL = 96  # tokens that one task multiplies, so that they stay in the L2 cache
ROWS_PER_TASK = 16  # tokens that one task quantises
# Random signs. Without them, the channels' common mean would all land in the first output of the rotation.
SIGNS = torch.randint(2, (MAX_ROTATED,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1

# The two forms of GELU differ by less than int8's rounding. Each activation is x * sigmoid(gate(x)).
GATES: dict[str, Callable[[Value], Value]] = {
    "gelu": lambda x: x * (x * x * 0.0713548 + 1.5957691),
    "quick_gelu": lambda x: x * 1.702,
}


class Int8Linear:
    """Holds a layer's quantised weights. Calling it quantises the input, and then multiplies."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str, norm: Norm | None) -> None:
        self._units = VectorUnits.of_this_cpu()
        self._gate = GATES.get("gelu" if activation.startswith("gelu") else activation)
        self._epsilon = norm.epsilon if norm else None
        weight = weight.float()
        outputs, inputs = weight.shape

        self._bias = torch.zeros(outputs) if bias is None else bias.float().clone()
        if norm and norm.bias is not None:  # it is the same for every token, so it need not be quantised
            self._bias += weight @ norm.bias.float()

        span = math.gcd(inputs, MAX_ROTATED)
        gain = norm.weight if norm else torch.ones(inputs)
        self._gain = gain.float() * SIGNS[:span].repeat(inputs // span)

        rotated = (weight.reshape(-1, span) @ rotation(span)).view(weight.shape)
        self._scales = _weight_scales(rotated, self._units)
        levels = rotated.div_(self._scales[:, None]).round_()
        self._offsets = (levels.sum(1) * -128).int()  # the inputs are unsigned, with 128 for zero
        self._weights = _pack(levels, self._units)

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Maps [..., inputs] to [..., outputs], which is added to `onto` in place if that is given."""
        x = x.float().contiguous()
        inputs = len(self._gain)
        outputs = len(self._bias)
        rows = x.numel() // inputs
        out = torch.empty(*x.shape[:-1], outputs) if onto is None else onto
        # The kernels get bare addresses, and can check nothing.
        assert x.shape[-1] == inputs
        assert out.numel() == rows * outputs and out.dtype == torch.float32 and out.is_contiguous()

        tile_height, _ = _tile_shape(self._units)
        levels = torch.empty(rows + tile_height, inputs, dtype=torch.uint8)  # the last tile is read whole
        row_scales = torch.empty(rows)
        tasks = math.ceil(rows / ROWS_PER_TASK)
        _quantise(tasks, x, self._gain, levels, row_scales, rows, width=inputs, epsilon=self._epsilon)

        _multiply(
            math.ceil(rows / PANEL) * (outputs // BLOCK),
            levels.view(torch.int32),
            row_scales,
            self._weights,
            self._offsets,
            self._scales,
            self._bias,
            out,
            rows,
            outputs,
            depth=inputs // 4,
            gate=self._gate,
            accumulate=onto is not None,
            units=self._units,
        )
        return out


@functools.cache
def rotation(span: int) -> Tensor:
    """Returns the weights' rotation: what `_quantise` does to the inputs, divided by `span` so that the two cancel."""
    matrix = torch.ones(1, 1)
    while len(matrix) < span:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix * SIGNS[:span, None] / span


def _weight_scales(weight: Tensor, units: VectorUnits) -> Tensor:
    """Returns, for each output, the weight that a level of 1 stands for."""
    peaks = torch.maximum(weight.amax(1), -weight.amin(1))
    if not units.vnni:  # the products of two neighbours must then add up within 16 bits
        pair_peaks = (weight[:, ::2] + weight[:, 1::2]).abs_().amax(1)
        peaks = torch.maximum(peaks, pair_peaks)
    return peaks.clamp_(min=1e-12) / 127


def _pack(levels: Tensor, units: VectorUnits) -> Tensor:
    """Lays weights [outputs, inputs] out in the order in which `_multiply` reads them.

    That is [tiles of outputs, inputs / 4, outputs of a tile], with four inputs in each int32.
    """
    _, tile_width = _tile_shape(units)
    quads = levels.to(torch.int8).view(torch.int32)
    tiles: Tensor = quads.unflatten(0, (-1, tile_width))
    return tiles.transpose(1, 2).contiguous()


def _tile_shape(units: VectorUnits) -> tuple[int, int]:
    """Returns the numbers of tokens and of outputs whose sums fit in the registers."""
    if units.lanes == 16:
        return 6, 64
    if units.vnni:
        return 6, 16
    return 4, 16


def _hadamard(blocks: list[Value]) -> list[Value]:
    """Applies a Hadamard transform to channels that come as vectors of BLOCK lanes."""
    if len(blocks) == 1:
        return [_hadamard_of_block(blocks[0])]
    half = len(blocks) // 2
    pairs = list(zip(_hadamard(blocks[:half]), _hadamard(blocks[half:]), strict=True))
    sums = [first + second for first, second in pairs]
    differences = [first - second for first, second in pairs]
    return sums + differences


def _hadamard_of_block(block: Value) -> Value:
    """Applies a Hadamard transform within one vector. Each round turns two lanes into their sum and difference."""
    for bit in (1, 2, 4, 8, 16, 32):
        signs = [-1 if lane & bit else 1 for lane in range(BLOCK)]
        partners = [lane ^ bit for lane in range(BLOCK)]
        block = block * floats(signs) + block.shuffled(partners)
    return block


@kernel
def _quantise(
    task: Value,
    x: Array,
    gain: Array,
    levels: Array,
    row_scales: Array,
    rows: Value,
    *,
    width: int,
    epsilon: float | None,
) -> None:
    """Rotates ROWS_PER_TASK rows of `x`, and writes their `levels` and `row_scales`.

    With an `epsilon`, each row is layer-normalised too. Its mean is subtracted first, and the division by its
    deviation goes into its scale.
    """
    rotated = scratch(F32, width)
    zeros = floats([0] * BLOCK)
    span = math.gcd(width, MAX_ROTATED)
    for n in loop((rows - task * ROWS_PER_TASK).at_most(ROWS_PER_TASK)):
        row = task * ROWS_PER_TASK + n
        values = x + row * width
        total = Variable(zeros)
        sum_of_squares = Variable(zeros)
        max_square = Variable(zeros)

        summed_width = 0 if epsilon is None else width  # without a norm, the mean stays zero
        for column in loop(summed_width, BLOCK):
            total.value += values[column, BLOCK]
        mean = total.value.reduced(add) / width

        for column in loop(width, span):
            blocks = []
            for offset in range(0, span, BLOCK):
                centred = values[column + offset, BLOCK] - mean
                sum_of_squares.value += centred * centred
                blocks.append(centred * gain[column + offset, BLOCK])
            for k, block in enumerate(_hadamard(blocks)):
                rotated[column + k * BLOCK] = block
                max_square.value = max_square.value.at_least(block * block)

        peak = max_square.value.reduced(Value.at_least).sqrt()
        scale = (peak / 127.4).at_least(1e-20)  # the peak still rounds to 127, and a row of zeros has a scale
        factor = scale.inverse()
        for column in loop(width, BLOCK):
            unsigned = rotated[column, BLOCK] * factor + 128.5  # 128 is zero, and the half makes `to` round
            levels[row * width + column] = unsigned.to(I32).to(I8)

        if epsilon is not None:
            variance = sum_of_squares.value.reduced(add) / width
            scale = scale / (variance + epsilon).sqrt()
        row_scales[row] = scale


@kernel
def _multiply(
    task: Value,
    levels: Array,
    row_scales: Array,
    weights: Array,
    offsets: Array,
    weight_scales: Array,
    bias: Array,
    out: Array,
    rows: Value,
    outputs: Value,
    *,
    depth: int,
    gate: Callable[[Value], Value] | None,
    accumulate: bool,
    units: VectorUnits,
) -> None:
    """Computes one PANEL of tokens by one BLOCK of outputs. `depth` counts the inputs in fours."""
    tile_height, tile_width = _tile_shape(units)
    top = task // (outputs // BLOCK) * PANEL
    left = task % (outputs // BLOCK) * BLOCK
    sums = scratch(I32, PANEL * BLOCK)
    panel_rows = (rows - top).at_most(PANEL)

    # Multiply in integers, one tile at a time.
    for x in loop(BLOCK, tile_width):
        for y in loop(panel_rows, tile_height):
            tile = [sums + (y + n) * BLOCK + x for n in range(tile_height)]
            tokens = [levels + (top + y) * depth + n * depth for n in range(tile_height)]
            initial = [offsets[left + x + n, units.lanes] for n in range(0, tile_width, units.lanes)]
            multiply_tile(tile, tokens, weights + (left + x) * depth, tile_width, depth, initial, units.add_int8)

    # Go back to float32, and apply the bias, the activation and the residual.
    lanes = 4 * units.lanes
    for y in loop(panel_rows):
        for x in loop(BLOCK, lanes):
            target = out + (top + y) * outputs + left + x
            column = left + x
            products = sums[y * BLOCK + x, lanes].to(F32)
            result = products * weight_scales[column, lanes] * row_scales[top + y] + bias[column, lanes]
            if gate:
                result = result / (exp(gate(result) * -1.0) + 1.0)
            if accumulate:
                result = result + target[0, lanes]
            target[0] = result
