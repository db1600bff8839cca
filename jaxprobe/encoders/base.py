"""What the rest of jaxprobe needs from an encoder."""

import abc
import copy
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, cast, get_args

import jax
import numpy as np
from jaxtyping import Bool, Float32, Int

from jaxprobe.data.sentence import Sentence
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.system.hashing import digest

Layer = int | Literal["mean"]
Pooling = Literal["mean", "max", "first", "last", "weighted", "model"]
Site = Literal["residual", "attention", "mlp", "neurons"]
# Which of some sentences still lack vectors. None means all.
Needed = Bool[np.ndarray, "sentence"] | None
# From this share of unknown tokens, the user is told.
HIGH_UNKNOWN_SHARE = 0.05


class Readout(NamedTuple):
    """One vector per sentence or word: a layer, pooled over tokens."""

    layer: Layer
    pooling: Pooling
    site: Site = "residual"

    @classmethod
    def parse(cls, layer: str, pooling: str, site: str = "residual") -> "Readout":
        """From the columns of results.csv."""
        number: Layer = "mean" if layer == "mean" else int(layer)
        return cls(number, cast(Pooling, pooling), cast(Site, site))

    def order(self) -> tuple[float, str, int]:
        layer = math.inf if self.layer == "mean" else self.layer
        return layer, self.pooling, get_args(Site).index(self.site)


class Screening(NamedTuple):
    """What an encoder's tokenizer makes of some sentences."""

    empty: Bool[np.ndarray, "sentence"]
    truncated: Bool[np.ndarray, "sentence"]
    # Special tokens aside. Both are None for an encoder whose tokens cannot be seen.
    tokens: Int[np.ndarray, "sentence"] | None = None
    unknown_tokens: Int[np.ndarray, "sentence"] | None = None
    # A word whose pieces also hold characters outside its span. None where that is not known.
    shared: Bool[np.ndarray, "sentence"] | None = None


class EncoderOptions(NamedTuple):
    """How a run wants its encoders to work."""

    devices: tuple[jax.Device, ...]
    dtype: str = "float32"
    matmul_precision: str = "auto"
    tokens_per_device: int | None = None
    # For downloads, as `cache_folder` takes it.
    cache_dir: Path | None = None
    # Bytes of host memory that encoding may use. A larger model is read a block at a time.
    memory_budget: int | None = None


class EncodedBatch(NamedTuple):
    """Vectors where they were computed: on the devices, or for other backends on the host."""

    indices: Int[np.ndarray, "sentence"]
    vectors: Mapping[Readout, Float32[jax.Array | np.ndarray, "*slot width"]]
    # Each sentence's slot, counted through all of them, where some are padding.
    slots: Int[np.ndarray, "sentence"] | None = None

    def on_host(self) -> dict[Readout, Float32[np.ndarray, "sentence width"]]:
        """A row for each of `indices`."""
        slots = slice(None) if self.slots is None else self.slots
        return {
            readout: np.asarray(array).reshape(-1, array.shape[-1])[slots]
            for readout, array in self.vectors.items()
        }


def any_needed(needed: Needed, indices: Sequence[int] | np.ndarray) -> bool:
    return needed is None or bool(needed[indices].any())


class Encoder(abc.ABC):
    """A frozen model. Layer 0 is its embedding output and layer `depth` its top."""

    depth: int
    backend: str
    # A Hugging Face model's `model_type`, or `laser` or `elmo`. Empty where it cannot be known.
    architecture: str = ""
    # Of the weights, settings and tokenizer; never of a name or path.
    fingerprint: str
    # Number format and matmul precision: with the fingerprint, all that decides the vectors.
    arithmetic: str
    uses_language: bool = False
    # The hub commit, where there is one.
    revision: str | None = None
    # Whether a token sees only those before it, so that a sentence's `first` means nothing.
    causal: bool = False
    # Put before each sentence.
    prompt: str = ""
    # Whether each sentence goes through the chat template.
    chat: bool = False
    # The size of a batch. None where there is no such thing, or until it has been chosen.
    tokens_per_device: int | None = None
    # What `encode` has computed so far, on all devices, without and with padding. 0 if not known.
    real_tokens: int = 0
    token_slots: int = 0

    _takes_prompts = False

    @abc.abstractmethod
    def width(self, readout: Readout) -> int: ...

    @abc.abstractmethod
    def memory_needed(self) -> int:
        """Bytes of host memory that `encode` holds while it runs."""

    @abc.abstractmethod
    def screen(self, sentences: Sequence[Sentence]) -> Screening:
        """Which sentences it cannot encode, or not in full.

        A word, which is a sentence with a span, is `empty` if it has no piece. It is `truncated`
        as well if any of its pieces is past the model's length.
        """

    @abc.abstractmethod
    def encode(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed = None
    ) -> Iterator[EncodedBatch]:
        """Yields each needed sentence once, in any order.

        Batches are formed from all the sentences, and those with none needed may be left out.
        """

    def readouts(
        self,
        layers: Sequence[Layer],
        poolings: Sequence[Pooling],
        sites: Sequence[Site] = ("residual",),
    ) -> list[Readout]:
        """Each layer with each pooling, at each site that has it. `model` comes once, at the top.

        Only the residual has a layer 0 and the pooling `model`. Neurons have no layer `mean`.
        """
        for pooling in poolings:
            if pooling not in get_args(Pooling):
                raise unknown("pooling", pooling, get_args(Pooling))
        ways = [way for way in poolings if way != "model"]
        crossed = []
        for site in sites:
            if site not in get_args(Site):
                raise unknown("site", site, get_args(Site))
            own = list(layers)
            if site != "residual":
                self.check_site(site)
                lacking = (0, "mean") if site == "neurons" else (0,)
                own = [layer for layer in layers if layer not in lacking]
                if not (own and ways):
                    raise JaxprobeError(
                        f"The site `{site}` lies within a block. Choose a layer from 1 to "
                        f"{self.depth}, and any pooling but `model`."
                    )
            crossed += [Readout(layer, way, site) for layer in own for way in ways]
        if "model" in poolings:
            self._check_own_pooling()
            crossed.append(Readout(self.depth, "model"))
        return list(dict.fromkeys(crossed))

    def check_site(self, site: Site) -> None:
        """Refuses a site within the blocks, unless it can be read."""
        raise JaxprobeError(
            f"The site `{site}` is only for a Hugging Face transformer. Choose `residual`."
        )

    def readout_key(self, readout: Readout) -> str:
        """What decides a readout's vectors besides the fingerprint. The cache is keyed by it too.

        It is empty but for `model`: models with the same weights may pool in different ways.
        """
        return ""

    def with_prompt(self, prompt: str) -> Self:
        """The same encoder with `prompt` before each sentence, in place of any earlier one."""
        if prompt in ("", self.prompt):
            return self
        if not self._takes_prompts:
            raise JaxprobeError(
                "A prompt is only for a Hugging Face model or a function. In a run with other "
                "encoders, set it under by_encoder."
            )
        prompted = copy.copy(self)
        plain = vars(prompted).setdefault("_plain_fingerprint", self.fingerprint)
        prompted.prompt, prompted.fingerprint = prompt, digest(plain, "prompt", prompt)
        return prompted

    def with_chat(self) -> Self:
        """The same encoder, reading each sentence as a user's message."""
        raise JaxprobeError("chat is only for a Hugging Face model with a chat template.")

    def keys(self, sentences: Sequence[Sentence]) -> bytes:
        """16 bytes for each sentence, by which the cache finds its vectors."""
        language_key = functools.cache(self.language_key)
        return b"".join(sentence.key(language_key(sentence.language)) for sentence in sentences)

    def prepare(self, readouts: Sequence[Readout]) -> None:  # noqa: B027
        """Loads and compiles ahead of `encode`. It may run on another thread, beside `screen`."""

    @property
    def stamp(self) -> str | None:
        """Of the files that it was opened from. None if they have changed, or cannot be watched."""
        return None

    def device_memory_needed(self) -> int:
        """Bytes that `encode` holds on each of JAX's accelerators, weights included."""
        return 0

    def resident_bytes(self) -> int:
        """The weights that it holds now: on each device, or for PyTorch on the host."""
        return 0

    def plan_note(self) -> str:
        """A phrase on how it will run, for `--dry_run`."""
        return ""

    def forget_tokens(self) -> None:  # noqa: B027  (most encoders keep none)
        """Frees the token ids that `screen` keeps for `encode`."""

    def release(self) -> None:
        """Frees the weights and token ids that it keeps. It loads them again if it needs them."""
        self.forget_tokens()

    def language_key(self, language: str) -> str:
        """What a sentence's language adds to its key in the cache."""
        return language if self.uses_language else ""

    def describe(self, languages: Sequence[str]) -> dict[str, dict[str, Any]]:
        """What run.json should record for each language, such as a fallback."""
        return {}

    def notices(self, languages: Sequence[str]) -> list[str]:
        """What a user should be told. Each is a sentence that the encoder's label will begin."""
        return []

    def resolve_layers(self, layers: Sequence[int | str]) -> tuple[Layer, ...]:
        """Turns `all` and `top` into numbers, dropping repeats."""
        numbers: list[Layer] = list(range(self.depth + 1))
        meanings: dict[str, list[Layer]] = {str(number): [number] for number in numbers}
        meanings |= {"top": [self.depth], "mean": ["mean"], "all": numbers}
        for layer in layers:
            if str(layer) not in meanings:
                raise unknown("layer", layer, meanings)
        return tuple(dict.fromkeys(meant for layer in layers for meant in meanings[str(layer)]))

    def _check_own_pooling(self) -> None:
        raise JaxprobeError(
            "The pooling `model` is only for a sentence-transformers model. Choose another."
        )


def refuse_words(sentences: Sequence[Sentence], encoder: str) -> None:
    """For the `screen` of an encoder that reads only whole, single sentences."""
    if any(sentence.span for sentence in sentences):
        raise JaxprobeError(
            f"{encoder} gives no vectors for words. Those take a Hugging Face model whose "
            "tokenizer tells each piece's place in the text, such as mbert or xlmr."
        )
    if any(sentence.text2 is not None or sentence.messages for sentence in sentences):
        raise JaxprobeError(
            f"{encoder} reads no pairs or conversations. A Hugging Face model does."
        )
