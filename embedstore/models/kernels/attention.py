"""Computes attention in int16, one head at a time. A head fits in the L2 cache, so nothing needs to be streamed.

Every x86 CPU multiplies int16 twice as fast as float32, and it has seven more bits than bfloat16. Each operand is
scaled so that its longest row has a length of MAX_ROW_LENGTH, which keeps every sum within 32 bits.

The quantised operands are arrays of I32, each of which holds a pair of int16: two neighbours along the axis that is
summed. Everything below `attend` is in the kernel language of `language.py`.
"""

from operator import add

import torch
from torch import Tensor

from embedstore.models.kernels.language import F32, I16, I32, Array, Value, Variable, floats, kernel, loop, scratch
from embedstore.models.kernels.tiles import VectorUnits, exp, multiply_tile

MAX_TOKENS = 1056  # limited because a head lies on its thread's stack
MAX_ROW_LENGTH = 32000.0  # just inside the range of an int16
SPARE_ROWS = 8  # after the last token, since a tile is always read whole
MINUS_INFINITY = -1e30  # as a logit


def supports(qkv: Tensor) -> bool:
    """Says whether the kernel takes this many tokens, and heads of this width."""
    _, tokens, _, _, width = qkv.shape
    return tokens <= MAX_TOKENS and width in range(8, 129, 8)


def attend(qkv: Tensor, bias: Tensor | None) -> Tensor:
    """Maps [batch, tokens, 3, heads, width] to [batch, tokens, heads, width]. `bias` [batch, tokens] favours keys."""
    assert supports(qkv)
    batch, tokens, _, heads, width = qkv.shape
    biases = torch.full((batch, MAX_TOKENS), MINUS_INFINITY)  # so the keys past the last token get no attention
    out = torch.empty(batch, tokens, heads, width)
    biases[:, :tokens] = 0 if bias is None else bias
    qkv = qkv.float().contiguous()
    _attend(batch * heads, qkv, biases, out, tokens, heads=heads, width=width, units=VectorUnits.of_this_cpu())
    return out


@kernel
def _attend(
    task: Value, qkv: Array, biases: Array, out: Array, tokens: Value, *, heads: int, width: int, units: VectorUnits
) -> None:
    """Computes one head of one image, for a tile's height of queries at a time."""
    tile_height = 8 if units.lanes == 16 else 4
    tile_width = 2 * units.lanes
    pairs = width // 2
    image = task // heads
    head = task % heads

    float_queries, float_keys, float_values = [
        qkv + (image * tokens * 3 + n) * heads * width + head * width for n in range(3)
    ]
    token_stride = 3 * heads * width
    queries, query_scale = _quantise(float_queries, tokens, token_stride, width)
    keys, key_scale = _quantise(float_keys, tokens, token_stride, width)
    values, value_scale = _quantise(float_values, tokens, token_stride, width)
    keys = _transpose_keys(keys, tokens, pairs, tile_width)
    values = _interleave_values(values, tokens, pairs)

    zeros = [floats([0] * units.lanes).to(I32)] * 2
    bias = biases + image * MAX_TOKENS
    score_scale = query_scale * key_scale
    sums = scratch(I32, tile_height * MAX_TOKENS)  # holds the scores, and then the output
    probabilities = scratch(I32, tile_height * MAX_TOKENS)
    sum_rows = [sums + n * MAX_TOKENS for n in range(tile_height)]
    probability_rows = [probabilities + n * MAX_TOKENS for n in range(tile_height)]

    for top in loop(tokens, tile_height):
        # scores = queries @ keys.T
        for x in loop(tokens, tile_width):
            query_rows = [queries + (top + n) * pairs for n in range(tile_height)]
            tile = [row + x for row in sum_rows]
            multiply_tile(tile, query_rows, keys + x * pairs, tile_width, pairs, zeros, units.add_int16)
        # probabilities = softmax(scores / sqrt(width) + bias)
        for y in loop(tile_height):
            scores = sums + y * MAX_TOKENS
            _softmax(scores, score_scale * width**-0.5, bias, probabilities + y * MAX_TOKENS, tokens, tile_width)
        # output = probabilities @ values
        for x in loop(width, tile_width):
            tile = [row + x for row in sum_rows]
            multiply_tile(tile, probability_rows, values + x, width, (tokens + 1) // 2, zeros, units.add_int16)
        # The output goes back to float32, for those of the tile's rows that are real tokens.
        for y in loop((tokens - top).at_most(tile_height)):
            target = out + ((image * tokens + top + y) * heads + head) * width
            for n in range(0, width, 8):
                target[n] = sums[y * MAX_TOKENS + n, 8].to(F32) * (value_scale / MAX_ROW_LENGTH)


def _quantise(source: Array, tokens: Value, stride: int, width: int) -> tuple[Array, Value]:
    """Rounds floats [tokens, width] to pairs [tokens, width / 2]. Returns those, and the float that 1 stands for."""
    target = scratch(I32, (MAX_TOKENS + SPARE_ROWS) * width // 2)
    lanes = next(size for size in (64, 16, 8) if width % size == 0)

    tiny = floats([1e-30]).reduced(add)  # as a scalar. It keeps a head of zeros from dividing by zero.
    max_squared_length = Variable(tiny)
    for token in loop(tokens):
        squares = []
        for x in range(0, width, lanes):
            chunk = source[token * stride + x, lanes]
            squares.append(chunk * chunk)
        max_squared_length.value = max_squared_length.value.at_least(sum(squares[1:], squares[0]).reduced(add))

    factor = max_squared_length.value.sqrt().inverse() * MAX_ROW_LENGTH
    for token in loop(tokens):
        for x in range(0, width, lanes):
            target[(token * width + x) // 2] = _round_to_int16(source[token * stride + x, lanes] * factor)
    return target, factor.inverse()


def _transpose_keys(keys: Array, tokens: Value, pairs: int, tile_width: int) -> Array:
    """Lays [tokens, pairs] out as [tokens / tile_width, pairs, tile_width], the order in which tiles read it."""
    target = scratch(I32, MAX_TOKENS * pairs)
    for token in loop(tokens):
        source = keys + token * pairs
        tile = target + token // tile_width * tile_width * pairs
        column = tile + token % tile_width
        for n in range(pairs):
            column[n * tile_width] = source[n]
    return target


def _interleave_values(values: Array, tokens: Value, pairs: int) -> Array:
    """Turns pairs of channels [tokens, width / 2] into pairs of tokens [tokens / 2, width]."""
    target = scratch(I32, (MAX_TOKENS + SPARE_ROWS) * pairs)
    width = 2 * pairs
    order = []
    for channel in range(width):
        order += [channel, width + channel]  # of the first token, then of the second
    for token in loop(tokens, 2):
        two_tokens = values[token * pairs, 2 * pairs].bits_as(I16, 2 * width)
        interleaved = two_tokens.shuffled(order)
        target[token * pairs] = interleaved
    return target


def _softmax(scores: Array, scale: Value, bias: Array, probabilities: Array, tokens: Value, lanes: int) -> None:
    """Writes one query's probabilities as int16, scaled so that they add up to MAX_ROW_LENGTH."""
    buffer = scratch(F32, MAX_TOKENS)  # holds the logits, and then their exponentials
    peaks = Variable(floats([MINUS_INFINITY] * lanes))
    totals = Variable(floats([0] * lanes))

    for x in loop(tokens, lanes):
        logits = scores[x, lanes].to(F32) * scale + bias[x, lanes]
        buffer[x] = logits
        peaks.value = peaks.value.at_least(logits)
    max_logit = peaks.value.reduced(Value.at_least)

    for x in loop(tokens, lanes):
        exponentials = exp(buffer[x, lanes] - max_logit)
        buffer[x] = exponentials
        totals.value += exponentials
    factor = totals.value.reduced(add).inverse() * MAX_ROW_LENGTH

    for x in loop(tokens, lanes):
        probabilities[x // 2] = _round_to_int16(buffer[x, lanes] * factor)


def _round_to_int16(x: Value) -> Value:
    """Rounds to the nearest integer. Conversion drops the fraction, so the value is made positive for it."""
    shifted = (x + 32768.5).to(I32)
    return (shifted - 32768).to(I16)
