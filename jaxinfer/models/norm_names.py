"""Where a layer has norms. Families give one name to norms in different places."""

from typing import NamedTuple


class NormNames(NamedTuple):
    """Each norm's name in a checkpoint, or None if there is none in that place."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None
