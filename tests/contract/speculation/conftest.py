import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.contract.speculation.heads import TAPS, eagle1, eagle3, save_head
from tests.contract.speculation.sizes import SIZES


@pytest.fixture(scope="session")
def drafters(tiny_model, tmp_path_factory):
    """A speculative_config for each method, which always drafts."""
    root = tmp_path_factory.mktemp("drafters")
    # The target with a little noise is right often, and not always.
    near_copy = shutil.copytree(tiny_model, root / "near_copy")
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: (weight * (1 + 0.1 * torch.randn(weight.shape, generator=generator))).to(weight.dtype)
        for name, weight in load_file(near_copy / "model.safetensors").items()
    }
    save_file(weights, near_copy / "model.safetensors")
    own = {
        "eagle": {"model": save_head(root / "first", *eagle1(), pickled=True)},
        "eagle3": {"model": save_head(root / "third", *eagle3(**TAPS))},
        "draft_model": {"model": str(near_copy)},
        "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
    }
    return {
        method: {"method": method, "num_speculative_tokens": 3, "adaptive": False} | keys
        for method, keys in own.items()
    }


@pytest.fixture(scope="session")
def subject_for(tiny_model, drafters):
    """Each method's engine, or a plain one for None, loaded once and handed out with an empty cache."""
    from jaxinfer.verify.subject import Subject

    @functools.cache
    def load(method):
        return Subject(tiny_model, SIZES | {"speculative_config": drafters.get(method)})

    def restarted(method, **limits):
        load(method).restart(**limits)
        return load(method)

    return restarted
