"""`hf_overrides`: a config.json as if the user had edited it."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.models.families.family import FULL, SLIDING
from jaxinfer.models.multimodal import TEXT_CONFIG

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers 4's and 5's, in the order that we read them
_KEPT_ACROSS_KINDS = ("rope_theta", "partial_rotary_factor")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A key replaces the file's. A multimodal model's text settings take it, in `text_config` or not."""
    result = {**config, **overrides}
    if isinstance(text := config.get(TEXT_CONFIG), Mapping):
        if isinstance(inner := overrides.get(TEXT_CONFIG, {}), Mapping):
            outer = {key: value for key, value in overrides.items() if key != TEXT_CONFIG}
            result[TEXT_CONFIG] = overridden(text, outer | dict(inner))
        return result
    if not overrides.keys() & {*_ROPE_KEYS, "rope_theta"}:
        return result
    # The user need not know which spelling the file has, so all are brought into one.
    changes = [
        config.get("rope_scaling"),
        *(overrides[key] or {"type": "default"} for key in _ROPE_KEYS if key in overrides),
    ]
    if overrides.get("rope_theta") is not None:
        changes.append({"rope_theta": overrides["rope_theta"]})
    rope = config.get("rope_parameters")
    for change in filter(None, changes):
        rope = _rope_with(rope or {}, change)
    if isinstance(rope, Mapping) and "rope_theta" in rope:
        result["rope_theta"] = rope["rope_theta"]
    return result | {"rope_scaling": None, "rope_parameters": rope}


def _rope_with(rope: Any, change: Any) -> Any:
    """A change that names a kind keeps only what all kinds have. Any other amends the settings."""
    if not isinstance(rope, Mapping) or not isinstance(change, Mapping):
        return change  # for the config's reader to refuse
    if (rope.keys() | change.keys()) & {FULL, SLIDING}:
        old, new = (x if x.keys() & {FULL, SLIDING} else {FULL: x} for x in (rope, change))
        return {**old, **{kind: _rope_with(old.get(kind) or {}, own) for kind, own in new.items()}}
    if change.keys() & {"rope_type", "type"}:
        rope = {key: rope[key] for key in _KEPT_ACROSS_KINDS if key in rope}
    return {**rope, **change}
