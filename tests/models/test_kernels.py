"""The int8 kernels against torch in float32, for each kind of vector unit that this CPU can stand in for."""

import pytest
import torch
import torch.nn.functional as F
from support import cosines

from embedstore.models.engine import ACTIVATIONS, Engine
from embedstore.models.layer_norm import Norm

if not Engine(torch.device("cpu")).has_eight_bits:
    pytest.skip("needs an x86 CPU", allow_module_level=True)

from embedstore.models.kernels.attention import attend
from embedstore.models.kernels.linear import Int8Linear, rotation
from embedstore.models.kernels.tiles import VectorUnits

THIS_CPU = VectorUnits.of_this_cpu()
KINDS = [
    VectorUnits(lanes, vnni)
    for lanes in (8, 16)
    for vnni in (False, True)
    if lanes <= THIS_CPU.lanes and vnni <= THIS_CPU.vnni
]


@pytest.fixture(autouse=True, params=KINDS, ids=str)
def units(request, monkeypatch):
    monkeypatch.setattr(VectorUnits, "of_this_cpu", lambda: request.param)
    torch.manual_seed(0)


@pytest.mark.parametrize(("activation", "inputs"), [("none", 64), ("gelu", 768), ("quick_gelu", 384)])
def test_a_fused_layer_equals_its_steps(activation, inputs):
    weight = torch.randn(128, inputs) / inputs**0.5
    bias = torch.randn(128)
    norm = Norm(*torch.randn(2, inputs), 1e-6) if activation != "none" else None
    layer = Int8Linear(weight, bias, activation, norm)
    for rows in (1, 7, 97, 200):
        x = torch.randn(rows, inputs) + 0.5
        stream = torch.randn(rows + 1, 128)
        activate, _ = ACTIVATIONS[activation]
        expected = activate(F.linear(norm(x) if norm else x, weight, bias))
        before = stream.clone()
        torch.testing.assert_close(layer(x), expected, atol=0.08, rtol=0)
        layer(x, onto=stream[:-1])
        torch.testing.assert_close(stream - before, F.pad(expected, (0, 0, 0, 1)), atol=0.08, rtol=0)


def test_int8_keeps_small_channels_beside_a_huge_one():
    x = torch.randn(50, 256)
    weight = torch.randn(64, 256)
    x[:, 7] *= 40
    weight[:, 7] = 0
    assert cosines(Int8Linear(weight, None, "none", None)(x), x @ weight.T).mean() > 0.999


def test_int8_does_not_overflow_on_the_largest_inputs():
    x = (torch.randint(2, (64, 64)) * 16.0 - 8) @ rotation(64).T  # every level is at its limit once it is rotated
    torch.testing.assert_close(Int8Linear(x, None, "none", None)(x), x @ x.T, atol=1.5, rtol=0)


def test_a_row_of_zeros_gives_the_bias():
    bias = torch.randn(64)
    torch.testing.assert_close(Int8Linear(torch.randn(64, 64), bias, "none", None)(torch.zeros(1, 64))[0], bias)


@pytest.mark.parametrize("width", [8, 64, 72])
def test_attention_equals_torchs(width):
    for tokens in (1, 33, 197, 1056):
        qkv = torch.randn(2, tokens, 3, 2, width)
        bias = torch.rand(2, tokens).mul(9).add(1).log()
        qkv[:, 0] *= 5
        expected = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), attn_mask=bias[:, None, None])
        torch.testing.assert_close(attend(qkv, bias), expected.transpose(1, 2), atol=0.04, rtol=0)
