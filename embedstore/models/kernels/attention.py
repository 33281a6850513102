"""Attention in int16, one head at a time. A head fits in the L2 cache, so nothing needs to be streamed.

Every x86 CPU multiplies int16 twice as fast as float32, and it has seven more bits than bfloat16. Each operand is
scaled so that its longest row has a length of LIMIT, which keeps every sum within 32 bits.
"""

from operator import add

import torch
from torch import Tensor

from embedstore.models.kernels.language import F32, I16, I32, Array, Value, Variable, floats, kernel, loop, scratch
from embedstore.models.kernels.tiles import Units, exp, multiply_tile

MOST_TOKENS = 1056  # a head lies on its thread's stack
LIMIT = 32000.0


def suits(qkv: Tensor) -> bool:
    return qkv.shape[1] <= MOST_TOKENS and qkv.shape[4] in range(8, 129, 8)


def attend(qkv: Tensor, bias: Tensor | None) -> Tensor:
    """[batch, tokens, 3, heads, width] -> [batch, tokens, heads, width]. `bias` [batch, tokens] favours keys."""
    assert suits(qkv)
    batch, tokens, _, heads, width = qkv.shape
    biases, out = torch.full((batch, MOST_TOKENS), -1e30), torch.empty(batch, tokens, heads, width)
    biases[:, :tokens] = 0 if bias is None else bias  # so the keys past the last token get no attention
    qkv = qkv.float().contiguous()
    _attend(batch * heads, qkv, biases, out, tokens, heads=heads, width=width, units=Units.of_this_cpu())
    return out


@kernel
def _attend(
    task: Value, qkv: Array, biases: Array, out: Array, tokens: Value, *, heads: int, width: int, units: Units
) -> None:
    """All the scratch arrays of I32 hold pairs of int16: the two that are neighbours along the axis that is summed."""
    lanes, height = units.lanes, 8 if units.lanes == 16 else 4
    span, pairs, image, head = 2 * lanes, width // 2, task // heads, task % heads
    own = [qkv + (image * tokens * 3 + n) * heads * width + head * width for n in range(3)]
    (queries, query_step), (keys, key_step), (values, value_step) = (
        _rounded(each, tokens, 3 * heads * width, width) for each in own
    )
    keys, values = _transposed(keys, tokens, pairs, span), _interleaved(values, tokens, pairs)
    zeros, bias, scale = [floats([0] * lanes).to(I32)] * 2, biases + image * MOST_TOKENS, query_step * key_step
    products, shares = scratch(I32, height * MOST_TOKENS), scratch(I32, height * MOST_TOKENS)
    rows, lefts = ([each + n * MOST_TOKENS for n in range(height)] for each in (products, shares))
    for top in loop(tokens, height):
        for x in loop(tokens, span):
            these = [queries + (top + n) * pairs for n in range(height)]
            multiply_tile([row + x for row in rows], these, keys + x * pairs, span, pairs, zeros, units.add_int16)
        for y in loop(height):
            _softmax(products + y * MOST_TOKENS, scale * width**-0.5, bias, shares + y * MOST_TOKENS, tokens, span)
        for x in loop(width, span):
            multiply_tile(
                [row + x for row in rows], lefts, values + x, width, (tokens + 1) // 2, zeros, units.add_int16
            )
        for y in loop((tokens - top).at_most(height)):
            target = out + ((image * tokens + top + y) * heads + head) * width
            for n in range(0, width, 8):
                target[n] = products[y * MOST_TOKENS + n, 8].to(F32) * (value_step / LIMIT)


def _rounded(source: Array, tokens: Value, stride: int, width: int) -> tuple[Array, Value]:
    """[tokens, width / 2], and the value of 1 in it."""
    target, longest = scratch(I32, (MOST_TOKENS + 8) * width // 2), Variable(floats([1e-30]).reduced(add))
    chunk = next(size for size in (64, 16, 8) if not width % size)
    for token in loop(tokens):
        first, *others = ((part := source[token * stride + x, chunk]) * part for x in range(0, width, chunk))
        longest.value = longest.value.at_least(sum(others, first).reduced(add))
    factor = longest.value.sqrt().inverse() * LIMIT
    for token in loop(tokens):
        for x in range(0, width, chunk):
            target[(token * width + x) // 2] = _to_int16(source[token * stride + x, chunk] * factor)
    return target, factor.inverse()


def _transposed(keys: Array, tokens: Value, pairs: int, span: int) -> Array:
    """[tokens, pairs] -> [tokens / span, pairs, span]"""
    target = scratch(I32, MOST_TOKENS * pairs)
    for token in loop(tokens):
        source, column = keys + token * pairs, target + token // span * span * pairs + token % span
        for n in range(pairs):
            column[n * span] = source[n]
    return target


def _interleaved(values: Array, tokens: Value, pairs: int) -> Array:
    """Pairs of channels [tokens, width / 2] -> pairs of tokens [tokens / 2, width]"""
    target, order = scratch(I32, (MOST_TOKENS + 8) * pairs), [n // 2 + n % 2 * 2 * pairs for n in range(4 * pairs)]
    for token in loop(tokens, 2):
        target[token * pairs] = values[token * pairs, 2 * pairs].bits_as(I16, 4 * pairs).shuffled(order)
    return target


def _softmax(products: Array, scale: Value, bias: Array, shares: Array, tokens: Value, span: int) -> None:
    """Of one query. Its shares add up to LIMIT."""
    logits, peak, total = scratch(F32, MOST_TOKENS), Variable(floats([-1e30] * span)), Variable(floats([0] * span))
    for x in loop(tokens, span):
        logits[x] = logit = products[x, span].to(F32) * scale + bias[x, span]
        peak.value = peak.value.at_least(logit)
    highest = peak.value.reduced(Value.at_least)
    for x in loop(tokens, span):
        logits[x] = share = exp(logits[x, span] - highest)
        total.value += share
    factor = total.value.reduced(add).inverse() * LIMIT
    for x in loop(tokens, span):
        shares[x // 2] = _to_int16(logits[x, span] * factor)


def _to_int16(x: Value) -> Value:
    return ((x + 32768.5).to(I32) - 32768).to(I16)
