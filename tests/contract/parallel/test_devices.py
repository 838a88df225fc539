"""Several devices give one device's bits, and each holds only its share."""

import jax
import pytest

from tests.contract.parallel.scenario import LONG, results, sharded_llm
from tests.contract.speculation.heads import TAPS, eagle3, save_head
from tests.support.helpers import bits, generate, params
from tests.support.tiny import save_model

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
exhaustive = pytest.mark.exhaustive


def bytes_by_device(arrays):
    held = {}
    for shard in (shard for array in arrays for shard in array.addressable_shards):
        held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return held


@pytest.mark.parametrize(
    ("tensor", "context"),
    [(2, 1), (1, 3), *(pytest.param(*mesh, marks=exhaustive) for mesh in ((1, 2), (1, 4), (1, 8), (2, 4)))],
)
def test_any_mesh_gives_one_devices_bits(tiny_model, one_device, tensor, context):
    llm, (alone, expected) = sharded_llm(tiny_model, tensor, context), one_device
    assert results(llm) == expected

    runner, whole = llm._instance.runner, alone._instance.runner
    weights, kv = bytes_by_device(runner.weights.arrays.values()), bytes_by_device(runner.caches)
    assert len(weights) == len(kv) == tensor * context
    all_weights, all_kv = (sum(x.nbytes for x in xs) for xs in (whole.weights.arrays.values(), whole.caches))
    assert max(weights.values()) < 1.25 * all_weights / tensor  # this small a model has much padding
    assert set(kv.values()) == {all_kv // tensor * (72 if context == 1 else 40) // 72}


@exhaustive
def test_8_bit_weights_and_drafts_on_chosen_devices(tiny_model, tmp_path):
    head = save_head(tmp_path, *eagle3(**TAPS))
    drafts = {"method": "eagle3", "model": head, "num_speculative_tokens": 1, "adaptive": False}
    llm = sharded_llm(tiny_model, 2, 2, quantization="int8", speculative_config=drafts, devices=[7, 5, 3, 1])
    assert results(llm) == results(sharded_llm(tiny_model, quantization="int8"))
    assert llm.stats.drafted_tokens > llm.stats.accepted_tokens > 0
    assert {device.id for device in bytes_by_device(llm._instance.runner.caches)} == {1, 3, 5, 7}


@exhaustive
@pytest.mark.parametrize(
    ("tensor", "context", "config", "options"),
    [
        (3, 1, {"model_type": "qwen2", "num_attention_heads": 9, "num_key_value_heads": 3}, {}),
        (4, 1, {"model_type": "qwen3", "num_attention_heads": 8, "num_key_value_heads": 4}, {}),
        (8, 1, {"num_attention_heads": 8, "num_key_value_heads": 8, "tie_word_embeddings": True}, {}),
        (1, 3, {"model_type": "mistral", "sliding_window": 300}, {"quantization": "fp8"}),
        (1, 2, {}, {"max_num_batched_tokens": 128, "dtype": "float32"}),
    ],
)
def test_other_families_and_widths(tmp_path, tensor, context, config, options):
    model = save_model(tmp_path, **config)
    assert results(sharded_llm(model, tensor, context, **options)) == results(sharded_llm(model, **options))


def test_kv_moves_between_meshes_and_warm_up_leaves_it_alone(tiny_model, one_device):
    # Short steps leave the warm-up fewer heights of logits to compile.
    alone, llm = one_device[0], sharded_llm(tiny_model, 1, 3, max_num_batched_tokens=4)
    llm.import_kv(alone.export_kv(LONG))
    before = [bytes(jax.device_get(cache)) for cache in llm._instance.runner.caches]
    llm.warm_up()
    assert [bytes(jax.device_get(cache)) for cache in llm._instance.runner.caches] == before
    outputs = generate(llm, [LONG], params())
    assert outputs[0].num_cached_tokens == 1088
    assert bits(outputs) == bits(generate(alone, [LONG], params()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor": 3}, "does not divide the model's 2 KV heads. Use 1 or 2"),
        ({"tensor": 2, "context": 50}, "takes 100 devices, .* tensor_parallel_size of 1 or 2"),
        ({"tensor": 2, "devices": [0, 0]}, "takes 2 different devices"),
        ({"devices": [99]}, "devices has 99"),
        ({"context": 0}, "decode_context_parallel_size"),
        ({"num_gpu_blocks_override": 40}, "holds 640 tokens, too few"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(tiny_model, options, message):
    with pytest.raises(ValueError, match=message):
        sharded_llm(tiny_model, **options)
