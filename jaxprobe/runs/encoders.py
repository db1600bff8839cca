"""A run's encoders: opening them all, and keeping count of what each makes of the text."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from jaxprobe.analyses.general.baselines import BASELINE_NAMES
from jaxprobe.config.settings import Config, EncoderChoices
from jaxprobe.encoders.base import HIGH_UNKNOWN_SHARE, Encoder, EncoderOptions, Readout, Screening
from jaxprobe.encoders.names import EncoderName, parse_encoder_name
from jaxprobe.errors import JaxprobeError
from jaxprobe.runs.workbench import Workbench
from jaxprobe.system import background
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.sources.base import MOST_NAMED, listed
from jaxprobe.vectors.cache import cache_folder
from jaxprobe.vectors.encoding import cache_root

# For a tokenizer, its libraries and the tokens of the run's sentences.
_TOKENIZER_MEMORY = 200 * 10**6
# A model is loaded before the data's needs are known only if it takes this little of the memory.
_SHARE_LOADED_AHEAD = 0.3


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

    def choices(self, config: Config) -> list[EncoderChoices]:
        """The sections of `by_encoder` that are for it, the most particular first."""
        own = self.label if self.label in config.by_encoder else self.kind
        names = [own, "causal"] if self.encoder.causal else [own]
        return [config.by_encoder[name] for name in names if name in config.by_encoder]

    def readouts(self, config: Config) -> list[Readout]:
        """The layers, poolings and sites that a config chooses for it."""
        choices = self.choices(config)
        layers = next((own.layers for own in choices if own.layers), config.layers)
        poolings = next((own.pooling for own in choices if own.pooling), config.pooling)
        try:
            return self.encoder.readouts(self.encoder.resolve_layers(layers), poolings, config.site)
        except JaxprobeError as error:
            raise JaxprobeError(f"{self.label}: {error}") from error

    def screen(self, items: Items) -> Screening:
        """Keeps count of what it finds."""
        screening = self.encoder.screen(items.sentences)
        for language, rows in items.rows_by_language.items():
            self._counts.setdefault(language, collections.Counter()).update(
                {
                    kind: int(per_sentence[rows].sum())
                    for kind, per_sentence in screening._asdict().items()
                    if per_sentence is not None
                }
            )
        return screening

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
            "chat": encoder.chat,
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
            rest = " run.json has every share." if len(high) > MOST_NAMED else ""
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


def open_ahead(
    configs: Sequence[Config], bench: Workbench, opened: Mapping[str, Encoder], loads: bool
) -> Future[None]:
    """On other threads: opens the encoders, and loads and compiles the first if it has work."""
    config, options = configs[0], _options(configs[0], bench)
    names = encoder_names(configs)
    opening = {
        entry: bench.opening(name, options)
        for entry, name in names.items()
        if name.label not in opened
    }

    def load_first() -> None:
        entry = config.encoders[0]
        with contextlib.suppress(JaxprobeError):  # the run will meet it again, and say so
            encoder = opened.get(names[entry].label) or opening[entry].result()
            named = _as_configured(RunEncoder(entry, names[entry], encoder), config)
            is_new = not cache_root(cache_folder(config.cache_dir), named.encoder).exists()
            is_small = encoder.memory_needed() < _SHARE_LOADED_AHEAD * (options.memory_budget or 0)
            if loads and is_new and is_small:
                named.encoder.prepare(named.readouts(config))

    return background.start(load_first)


def _options(config: Config, bench: Workbench) -> EncoderOptions:
    return EncoderOptions(
        bench.devices,
        config.dtype,
        config.matmul_precision,
        config.tokens_per_device,
        cache_folder(config.cache_dir),
        bench.budget(config.memory_limit).host - _TOKENIZER_MEMORY,
    )


def _as_configured(named: RunEncoder, config: Config) -> RunEncoder:
    prompts = (own.prompt for own in named.choices(config) if own.prompt is not None)
    encoder = named.encoder.with_prompt(next(prompts, config.prompt))
    return dataclasses.replace(named, encoder=encoder.with_chat() if config.chat else encoder)


def open_encoders(
    configs: Sequence[Config], bench: Workbench, opened: Mapping[str, Encoder]
) -> dict[str, RunEncoder]:
    """By label. Tries every one, so that a single message names all that cannot be loaded."""
    options, encoders, faults = _options(configs[0], bench), {}, []
    for entry, name in encoder_names(configs).items():
        try:
            encoder = opened.get(name.label) or bench.open(name, options)
            config = next(config for config in configs if entry in config.encoders)
            encoders[name.label] = _as_configured(RunEncoder(entry, name, encoder), config)
        except JaxprobeError as error:
            faults.append(f"Cannot load {name.label}. {error}")
    if faults and encoders:
        usable = ",".join(encoder.entry for encoder in encoders.values())
        faults.append(f"To run the others alone, add --encoders={usable}")
    if faults:
        raise JaxprobeError("\n".join(faults))
    return encoders
