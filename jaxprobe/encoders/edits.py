"""Changes to the residual stream in the middle of a forward pass, for any backend."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxprobe.encoders.base import Site
from jaxprobe.system.devices import next_power_of_two
from jaxprobe.system.hashing import digest

# Two more sites for `forward`. The stream is what is edited: the residual, before any final norm.
STREAM = cast(Site, "stream")
# 1 where a feed-forward unit's nonlinearity gives a positive number, and 0 elsewhere.
FIRING = cast(Site, "firing")
# Edits are padded to this rank, so that they share one compiled program.
_LEAST_RANK = 8


class Edit(NamedTuple):
    """Adds `((h - centre) @ reads + offsets) @ writes` to each piece of a word whose mean is h."""

    layer: int
    reads: Float[np.ndarray, "width rank"]
    writes: Float[np.ndarray, "rank width"]
    centre: Float[np.ndarray, "width"] | float = 0.0
    offsets: Float[np.ndarray, "#sentence rank"] | float = 0.0

    @property
    def digest(self) -> str:
        return digest(int(self.layer), *(np.asarray(part, np.float32) for part in self[1:]))

    def at_random(self, seed: int | Sequence[int]) -> "Edit":
        """The control: each change keeps its length and sign, and turns to a random direction."""
        _, lengths = np.linalg.qr(self.writes.T)
        frame, signs = np.linalg.qr(np.random.default_rng(seed).normal(size=self.writes.T.shape))
        return self._replace(writes=((frame * np.sign(signs.diagonal())) @ lengths).T)


class FunctionEdit(NamedTuple):
    """A user's function from states to new ones. It is given JAX arrays on every backend."""

    layer: int
    function: Callable[[Any], Any]

    def apply(self, states: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jnp.asarray(self.function(jnp.asarray(states)), jnp.float32)


# The edits of one run through the model. An empty one is the model as it is.
Variant = Sequence[Edit | FunctionEdit]


class Edits(NamedTuple):
    """Variants, and where in each text they apply: to its tokens from `first` up to `stop`."""

    variants: Sequence[Variant]
    first: Int[np.ndarray, "text"]
    stop: Int[np.ndarray, "text"]
    # Each text's row of the offsets.
    sentences: Int[np.ndarray, "text"]
    # Whether those tokens are one word. If not, each is its own h.
    is_word: bool

    def groups(
        self, texts: Int[np.ndarray, "row token"], positions: Int[np.ndarray, "row token"]
    ) -> Int[np.ndarray, "row token"]:
        """Tokens with the same number share an h. Those with -1 are left alone, as padding is."""
        inside = (texts >= 0) & (positions >= self.first[texts]) & (positions < self.stop[texts])
        numbers = texts if self.is_word else np.arange(texts.shape[1])
        return np.where(inside, numbers, -1).astype(np.int32)

    def arrays(self, edit: Edit, texts: Int[np.ndarray, "row token"]) -> list[np.ndarray]:
        """What `edited` takes after the states and groups."""
        width, rank = edit.reads.shape
        padded = max(next_power_of_two(rank), _LEAST_RANK)
        reads, writes = np.zeros((width, padded), np.float32), np.zeros((padded, width), np.float32)
        reads[:, :rank], writes[:rank] = edit.reads, edit.writes
        given, offsets = np.atleast_2d(edit.offsets), np.zeros((*texts.shape, padded), np.float32)
        offsets[..., :rank] = given[self.sentences[texts]] if len(given) > 1 else given
        return [offsets, np.full(width, edit.centre, np.float32), reads, writes]


def edited(states: Any, groups: Any, offsets: Any, centre: Any, reads: Any, writes: Any) -> Any:
    """An `Edit`, applied to states of shape (row, token, width) in JAX or NumPy."""
    together = (groups[:, :, None] == groups[:, None, :]).astype(states.dtype)
    amounts = together @ ((states - centre) @ reads) / together.sum(-1, keepdims=True) + offsets
    return states + (amounts * (groups >= 0)[..., None]) @ writes
