"""Granite 4 stores gate and up as one module, which is split on loading."""

import numpy as np
import pytest

from jaxinfer.checkpoint.weight_sources import checked_tensors
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.quantization import Scheme
from tests.support.tiny import GRANITE_4, SHAPE
from tests.support.tiny_w8a8 import settings_for

FUSED, MLP = "model.layers.1.shared_mlp.input_linear", "model.layers.1.mlp"
WEIGHT = np.arange(640 * 192, dtype=np.float32).reshape(640, 192)


def select(tensors, **changes):
    return checked_tensors(tensors, ModelConfig.from_hf(SHAPE | GRANITE_4 | changes), True, None)


@pytest.mark.parametrize("scales", [np.arange(640.0), np.arange(640.0)[:, None], np.array(3.0)], ids=np.shape)
def test_scales_are_split_by_row_or_else_shared(scales):
    scheme = Scheme("int8", per_channel=scales.size > 1, static=True)
    given = {"weight": WEIGHT.astype(np.int8), "weight_scale": scales, "input_scale": np.array([0.5])}
    found = select(
        {f"{FUSED}.{part}": x for part, x in given.items()},
        quantization_config=settings_for({"re:.*input_linear": scheme}),
    )
    for part, x in given.items():
        gate, up = (found[f"{MLP}.{name}_proj.{part}"].ravel() for name in ("gate", "up"))
        assert np.array_equal(np.hstack([gate, up]), x.ravel() if x.size > 1 else [x.item()] * 2)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{FUSED}.weight": WEIGHT[:-1]}, rf"gate_proj.weight is \(319, 192\).*from {FUSED}"),
        ({f"{FUSED}.weight": np.array(1.0)}, f"misshapen.*from {FUSED}"),
        ({f"{FUSED}.bias": WEIGHT[:, 0]}, f"unknown.*from {FUSED}"),
        (
            {f"{FUSED}.weight": WEIGHT, f"{MLP}.up_proj.weight": WEIGHT[320:]},
            f"{FUSED}.weight holds .*up_proj",
        ),
    ],
)
def test_a_fault_names_the_stored_module(tensors, message):
    with pytest.raises(ValueError, match=message):
        select(tensors)
