"""What the kernels share: the CPU's vector units, the inner loop of a matrix multiplication, and the exponential."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from embedstore.models.kernels.language import F32, I8, I16, I32, Array, Value, Variable, instruction, loop


@dataclass(frozen=True)
class Units:
    lanes: int  # of 32 bits. AVX-512 has 32 registers of 16 lanes, and AVX2 has 16 of 8.
    vnni: bool

    @staticmethod
    @functools.cache
    def of_this_cpu() -> "Units":
        from llvmlite.binding import get_host_cpu_features

        if torch.backends.cpu.get_cpu_capability() == "AVX512":
            return Units(16, bool(get_host_cpu_features().get("avx512vnni")))
        return Units(8, bool(get_host_cpu_features().get("avxvnni")))

    def add_int8(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        """Each lane gains the four products of its bytes. Without VNNI, two neighbours must add up within 16 bits."""
        if self.vnni:
            return instruction(f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", sums, sums, unsigned, signed)
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        ones = sums.bits_as(I16, 2 * self.lanes).like(1)
        pairs = instruction(name, ones, unsigned.bits_as(I8, 4 * self.lanes), signed.bits_as(I8, 4 * self.lanes))
        return self.add_int16(sums, pairs, ones)

    def add_int16(self, sums: Value, left: Value, right: Value) -> Value:
        """Each lane gains the two products of its halves."""
        if self.vnni:
            return instruction(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", sums, sums, left, right)
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return sums + instruction(name, sums, left.bits_as(I16, 2 * self.lanes), right.bits_as(I16, 2 * self.lanes))


def multiply_tile(
    out: list[Array],
    left: list[Array],
    right: Array,
    stride: int,
    depth: Value | int,
    start: list[Value],
    add_products: Callable[[Value, Value, Value], Value],
) -> None:
    """out[y][x] = start[x] + the sum over k of left[y][k] * right[k * stride + x]. The sums stay in registers."""
    lanes, sums = start[0].lanes, [[Variable(each) for each in start] for _ in left]
    for k in loop(depth):
        vectors = [right[k * stride + n * lanes, lanes] for n in range(len(start))]
        for row, totals in zip(left, sums, strict=True):
            number = row[k].repeated(lanes)
            for vector, total in zip(vectors, totals, strict=True):
                total.value = add_products(total.value, number, vector)
    for row, totals in zip(out, sums, strict=True):
        for n, total in enumerate(totals):
            row[n * lanes] = total.value


def exp(x: Value) -> Value:
    """To within 0.006%, for x from -60 to 60. Beyond that it is constant, so that no product becomes subnormal."""
    power = (x * math.log2(math.e)).at_least(-86.0).at_most(86.0)
    whole = (power + 127.5).to(I32)  # the nearest integer, as a float's exponent field holds it
    rest = (power - (whole.to(F32) - 127.0)) * math.log(2)
    series = (((rest * (1 / 24) + 1 / 6) * rest + 0.5) * rest + 1.0) * rest + 1.0
    return series * (whole * (1 << 23)).bits_as(F32, x.lanes)
