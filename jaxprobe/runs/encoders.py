"""A run's encoders: opening them all, and keeping count of what each makes of the text."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxprobe.analyses.general.baselines import BASELINE_NAMES
from jaxprobe.config.settings import Config, EncoderChoices
from jaxprobe.encoders.base import HIGH_UNKNOWN_SHARE, Encoder, EncoderOptions, Readout
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import EncoderName, parse_encoder_name
from jaxprobe.errors import JaxprobeError
from jaxprobe.results.folder import RunFolder
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.sources.base import MOST_NAMED, listed
from jaxprobe.vectors.cache import cache_folder
from jaxprobe.vectors.texts import encoding_budget


@dataclasses.dataclass
class RunEncoder:
    # As `--encoders` has it.
    entry: str
    name: EncoderName
    encoder: Encoder
    _counts: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.name.label

    @property
    def kind(self) -> str:
        """`laser` for `mine=laser:PATH` and for `random:laser`."""
        return self.entry.removeprefix(f"{self.label}=").removeprefix("random:").partition(":")[0]

    def choices(self, config: Config) -> EncoderChoices:
        return config.by_encoder.get(self.label) or config.by_encoder.get(
            self.kind, EncoderChoices()
        )

    def readouts(self, config: Config, earlier: RunFolder | None) -> list[Readout]:
        """The layers and poolings that a config chooses for it."""
        choices = [self.choices(config)]
        rows = earlier.results.rows() if earlier else []
        # A folder that has only a causal model's first token keeps to it.
        if self.encoder.causal and {row.pooling for row in rows if row.encoder == self.label} != {
            "first"
        }:
            choices.append(config.by_encoder.get("causal", EncoderChoices()))
        layers = next((own.layers for own in choices if own.layers), config.layers)
        poolings = next((own.pooling for own in choices if own.pooling), config.pooling)
        try:
            return self.encoder.readouts(self.encoder.resolve_layers(layers), poolings)
        except JaxprobeError as error:
            raise JaxprobeError(f"{self.label}: {error}") from error

    def usable_part(self, items: Items) -> Items:
        """The sentences that give it any tokens."""
        screening = self.encoder.screen(items.sentences)
        for language, rows in items.rows_by_language.items():
            self._counts.setdefault(language, collections.Counter()).update(
                {
                    kind: int(per_sentence[rows].sum())
                    for kind, per_sentence in screening._asdict().items()
                    if per_sentence is not None
                }
            )
        return items.without(screening.empty)

    def description(self) -> dict[str, Any]:
        """Its entry in run.json."""
        encoder, shares = self.encoder, self._unknown_shares()
        own_account = encoder.describe(list(self._counts))
        languages = {language: dict(own_account.get(language, {})) for language in self._counts}
        for language, entry in languages.items():
            if language in shares:
                entry["unknown_share"] = shares[language]
            if (key := encoder.language_key(language)) not in ("", language):
                entry["fingerprint"] = key
        return {
            "source": self.name.source,
            "revision": encoder.revision,
            "named_revision": self.name.revision,
            "backend": encoder.backend,
            "fingerprint": encoder.fingerprint,
            "arithmetic": encoder.arithmetic,
            "depth": encoder.depth,
            "causal": encoder.causal,
            "prompt": encoder.prompt,
            "sentences_skipped": self._total("empty"),
            "sentences_truncated": self._total("truncated"),
            "languages": languages,
        }

    def notices(self) -> list[str]:
        notices = self.encoder.notices(list(self._counts))
        if empty := self._total("empty"):
            notices.append(f"skips {empty:,} sentences or words that give it no tokens.")
        if truncated := self._total("truncated"):
            notices.append(f"cuts {truncated:,} sentences that are too long for it.")
        if high := [
            f"{language or 'the text'} ({share:.0%})"
            for language, share in self._unknown_shares().items()
            if share >= HIGH_UNKNOWN_SHARE
        ]:
            rest = " run.json has every share." * (len(high) > MOST_NAMED)
            notices.append(f"has a high share of unknown tokens in: {listed(high)}.{rest}")
        return [f"{self.label} {notice}" for notice in notices]

    def _total(self, kind: str) -> int:
        return sum(counts[kind] for counts in self._counts.values())

    def _unknown_shares(self) -> dict[str, float]:
        return {
            language: counts["unknown_tokens"] / counts["tokens"]
            for language, counts in self._counts.items()
            if counts["tokens"]
        }


def encoder_names(configs: Sequence[Config]) -> dict[str, EncoderName]:
    """By entry. Designs that list the same entry share one encoder."""
    names = {entry: parse_encoder_name(entry) for config in configs for entry in config.encoders}
    labels = [name.label for name in names.values()]
    for label in labels:
        if labels.count(label) > 1 or label in BASELINE_NAMES:
            raise JaxprobeError(f"The label {label!r} is taken. Choose another with LABEL=SOURCE.")
    return names


def open_encoders(
    configs: Sequence[Config], devices: tuple[jax.Device, ...], opened: Mapping[str, Encoder]
) -> dict[str, RunEncoder]:
    """By label. Tries every one, so that a single message names all that cannot be loaded."""
    config = configs[0]
    options = EncoderOptions(
        devices,
        config.dtype,
        config.matmul_precision,
        config.tokens_per_device,
        cache_folder(config.cache_dir),
        encoding_budget(config.memory_limit),
    )
    encoders, faults = {}, []
    for entry, name in encoder_names(configs).items():
        try:
            encoder = opened.get(name.label) or open_encoder(name, options)
            named = RunEncoder(entry, name, encoder)
            own = next(own for own in configs if entry in own.encoders)
            prompts = [named.choices(own).prompt, config.prompt]
            if encoder.causal and "causal" in own.by_encoder:
                prompts.insert(1, own.by_encoder["causal"].prompt)
            named.encoder = encoder.with_prompt(next(text for text in prompts if text is not None))
            encoders[name.label] = named
        except JaxprobeError as error:
            faults.append(f"Cannot load {name.label}. {error}")
    if faults and encoders:
        usable = ",".join(encoder.entry for encoder in encoders.values())
        faults.append(f"To run the others alone, add --encoders={usable}")
    if faults:
        raise JaxprobeError("\n".join(faults))
    return encoders
