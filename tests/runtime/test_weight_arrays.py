"""How stored tensors become a GPU's arrays. Packing is plain XLA, so any device can check it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxinfer.engine.stats import Stats
from jaxinfer.models.layers import Build, Linear
from jaxinfer.models.parts import Part
from jaxinfer.models.schemes import BlockFp8, Int4
from jaxinfer.runtime.compile.programs import Programs
from jaxinfer.runtime.weights import Weights
from pallas_kernels.context import WholeContext
from pallas_kernels.four_bit import Coding
from pallas_kernels.hopper import Hopper
from tests.pallas_kernels.four_bit_harness import four_bit

BUILD = Build(jnp.dtype("bfloat16"), WholeContext(Hopper(132), 0))
NAMES = "x.weight", "x.weight_scale", "x.weight_zero_point"


def weights_of(scheme, experts=None):
    part = Part(lambda: Linear((64, 256), BUILD, scheme, experts=experts), shards=1)
    shapes = {name: tensor.shape for name, tensor in part.stored_tensors("x.").items()}
    programs = Programs(Mesh(np.array(jax.devices()[:1]), "tensor"), "packing", Stats())
    return Weights(programs, BUILD, shapes, part.weight_types("x."))


def test_four_bit_tensors_share_one_array_whatever_their_order_and_each_may_be_replaced():
    first, second = (four_bit(seed, Coding("int4", 128, 256, has_zeros=True), 3, 64) for seed in (0, 1))
    weights, tensors = weights_of(Int4("awq", 128, symmetric=False), 3), (first.weight, *first[2:4])

    def holds(stored):
        (held,) = weights.arrays.values()
        return weights.on_devices and np.array_equal(held, BUILD.backend.pack_four_bit(stored).weight)

    for order in itertools.permutations(zip(NAMES, tensors, strict=True)):
        weights.arrays.clear()
        for name, tensor in order:
            list(weights.load({name: tensor}))
        assert holds(first)

    weights.park()
    list(weights.load({"x.weight_scale": second.scales}))
    assert holds(first._replace(scales=second.scales)) and not holds(first)

    absent = np.broadcast_to(np.array([True, False, True])[:, None, None], second.weight.shape)
    list(weights.load({"x.weight": np.ma.masked_array(second.weight, absent)}))
    assert holds(first._replace(weight=np.where(absent, first.weight, second.weight), scales=second.scales))


def test_block_scales_that_differ_within_a_block_are_refused():
    weights, scales = weights_of(BlockFp8("fp8")), np.float32([[1, 2], [3, 4]]).repeat(32, axis=0)
    list(weights.load({"x.weight_scale": scales}))
    assert weights.arrays["x.weight_scale"].tolist() == [[1, 3], [2, 4]]
    scales[40, 1] = 5
    with pytest.raises(ValueError, match=r"x\.weight_scale differs among 32 neighbouring outputs"):
        list(weights.load({"x.weight_scale": scales}))
