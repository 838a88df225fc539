"""Each family: against transformers, and against disturbances."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxinfer.verify.disturbances import SCHEDULES, Subject, _among_strangers
from jaxinfer.verify.traffic import Traffic
from pallas_kernels.backend import SEGMENT
from tests.contract.test_accuracy import check_bfloat16, check_float32
from tests.support.helpers import FEW_BUCKETS, SIZES, random_ids, small_llm
from tests.support.tiny import (
    GEMMA_3,
    GEMMA_4,
    GRANITE_3,
    GRANITE_4,
    OLMO_3,
    PHI_4,
    SMOLLM_3,
    YARN,
    save_model,
)

pytestmark = pytest.mark.gpu_families

SHAPES = Path(__file__).parents[2] / "scripts" / "shapes"
# The long prompts here and in `verify` carry each window across the segment boundary at key 512.
FAMILIES = {
    "qwen2": {
        "model_type": "qwen2",
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 200,
        "max_window_layers": 1,
        "rope_parameters": YARN,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 4},
    "mistral": {"model_type": "mistral", "sliding_window": 37},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "qwen3 with everything": {
        "model_type": "qwen3",
        "num_attention_heads": 10,
        "num_hidden_layers": 3,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 513,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": YARN,
    },
    "mistral that sees one key": {"model_type": "mistral", "sliding_window": 1, "head_dim": 128},
    "granite 4": GRANITE_4,
    "granite 3 with biases": GRANITE_3 | {"attention_bias": True, "mlp_bias": True},
    "granite 4 without rope": GRANITE_4 | {"position_embedding_type": None, "attention_bias": True},
    "gemma 3": GEMMA_3,
    "gemma 4": GEMMA_4,
    "gemma 4 unified, with its own values": GEMMA_4
    | {"model_type": "gemma4_unified_text", "attention_k_eq_v": False},
    "smollm3": SMOLLM_3,
    "olmo 2": {"model_type": "olmo2", "attention_bias": True, "pad_token_id": None},
    "olmo 3": OLMO_3,
    "phi 4": PHI_4,
    "phi 3": {
        "model_type": "phi3",
        "num_attention_heads": 2,
        "head_dim": 96,
        "sliding_window": 199,
        "pad_token_id": None,
    },
}
NEWER = ("gemma 3", "gemma 4", "smollm3", "olmo 3", "phi 4")
PROMPT = random_ids(0, 800)
WITHOUT_A_CROWD = [disturb for disturb in SCHEDULES if disturb is not _among_strangers]


def families(*always):
    return [pytest.param(name, marks=() if name in always else pytest.mark.exhaustive) for name in FAMILIES]


def subject_of(model, thorough, **options):
    """On a GPU, all steps of the quick sizes would be padded to the same buckets."""
    quick = not thorough and jax.default_backend() == "cpu"
    return Subject(model, SIZES | (FEW_BUCKETS if quick else {}) | options)


def assert_invariant(subject, traffic=None):
    seats = subject.layout.limits.seats  # requests that wait for a seat would never be preempted
    traffic = traffic or Traffic(*(field[:seats] for field in subject.traffic()))
    base = subject.run(traffic)
    values = [bits for result in base.results for entry in result for _, bits, _ in entry.logprobs]
    assert np.isfinite(np.frombuffer(bytes.fromhex("".join(values)), ">f4")).all()  # NaNs would be equal too
    # A crowd shows only if there is a larger bucket for it to fill.
    crowds = seats > len(traffic.prompts)
    rows = [disturb(subject, traffic, base) for disturb in (SCHEDULES if crowds else WITHOUT_A_CROWD)]
    assert [row for row in rows if row.difference or not row.occurred] == []


@pytest.mark.parametrize("family", families("qwen3", "granite 4", "gemma 4", "phi 4"))
def test_float32_agrees_with_transformers(tmp_path, family):
    model = save_model(tmp_path, tokenizer=False, **FAMILIES[family])
    check_float32(small_llm(model, dtype="float32", **FEW_BUCKETS), model, PROMPT)


@pytest.mark.parametrize("family", families() if jax.default_backend() == "cpu" else families(*NEWER))
def test_bfloat16_is_accurate_and_invariant(tmp_path, family):
    model = save_model(tmp_path, tokenizer=False, **FAMILIES[family])
    subject = subject_of(model, thorough=True)
    check_bfloat16(subject.llm, model, PROMPT)
    assert_invariant(subject)


def check_real_widths(folder, shape, quantization, long_prompt, backend, **changes):
    config = json.loads((SHAPES / shape / "config.json").read_text())
    # A tied head has the same shape, and keeps each model's weights near 2 GB.
    cut = {"num_hidden_layers": 2, "tie_word_embeddings": True}
    if "layer_types" in config:
        cut["layer_types"] = config["layer_types"][:2]
    (folder / "config.json").write_text(json.dumps(config | cut | changes))
    sizes = {"max_model_len": 5120, "block_size": 64, "num_gpu_blocks_override": 128}
    subject = Subject(str(folder), SIZES | sizes | {"load_format": "dummy", "quantization": quantization})
    assert subject.llm._instance.fingerprint_parts["backend"] == backend
    assert all(long_prompt > (layer.window or 0) for layer in subject.llm._instance.description.config.layers)
    traffic = subject.traffic()
    traffic.prompts[0] = random_ids(0, long_prompt, subject.vocab_size)
    assert_invariant(subject, traffic)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("shape", "quantization"),
    [
        *((shape, None) for shape in ("llama-3.2-1b", "qwen2.5-7b", "qwen3-8b", "mistral-7b")),
        *((shape, None) for shape in ("granite-4.0-350m", "granite-3.3-8b")),
        pytest.param("granite-4.0-350m", "int8", marks=pytest.mark.exhaustive),
        pytest.param("llama-3.2-1b", "int8", marks=pytest.mark.exhaustive),
        pytest.param("qwen2.5-7b", "fp8", marks=pytest.mark.exhaustive),
    ],
)
def test_real_widths_are_invariant_on_hopper(tmp_path, shape, quantization):
    # While this prompt is being continued, the first segment leaves Mistral's window.
    check_real_widths(tmp_path, shape, quantization, 4096 + SEGMENT - 10, "hopper")
