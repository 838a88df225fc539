"""What a layer keeps of a request between steps. All that sizes, lays out or moves state reads it here."""

from typing import NamedTuple


class PagedKV(NamedTuple):
    """A key and a value for each position. In one model, layers with the same window have the same state."""

    heads: int  # of all shards together
    dim: int
    window: int | None = None  # query i sees the keys j with i - window < j <= i

    @property
    def values_per_token(self) -> int:
        return 2 * self.heads * self.dim
