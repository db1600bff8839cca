"""Turns a file of sentences, one a line, into an .npz file of vectors per layer."""

import re
import zipfile
from pathlib import Path

import numpy as np
from absl import flags

from jaxprobe.cli import config_flags
from jaxprobe.config.loading import validate
from jaxprobe.config.settings import Config
from jaxprobe.data.io.text import fault_at, read_all_lines
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.names import SYNTAX, parse_encoder_name
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.files import atomic_write
from jaxprobe.vectors.cache import cache_folder

_CONFIG_FLAGS = ("layers", "pooling", "site", "dtype", "platform", "cache_dir", "memory_limit")


def define_flags(values: flags.FlagValues) -> None:
    for name, help_text in {
        "encoder": f"One of {SYNTAX}.",
        "input": "A text file with one sentence a line.",
        "out": "The .npz file to write: layer_N per layer; lines, each row's line number; "
        "and with --spans, spans, each row's characters.",
        "language": "The sentences' language, for encoders that use it.",
        "prompt": "Text to put before each sentence, such as 'query: '.",
        "spans": "For vectors of words: `words` for all that spaces separate, or a file whose rows "
        "are LINE START END, with lines counted from 1 and characters from 0.",
    }.items():
        flags.DEFINE_string(name, None, help_text, flag_values=values)
    flags.DEFINE_bool("chat", False, "Put each line through the chat template.", flag_values=values)
    config_flags.define(values, _CONFIG_FLAGS)


def execute(values: flags.FlagValues) -> None:
    config_flags.require(values, "encoder", "input", "out")
    config = validate(Config, config_flags.overrides(values, _CONFIG_FLAGS))
    if len(config.pooling) > 1 or len(config.site) > 1:
        raise JaxprobeError("encode takes one --pooling and one --site.")
    source, out = Path(values.input).expanduser(), Path(values.out).expanduser()
    if out.is_dir() or out.resolve() == source.resolve():
        raise JaxprobeError(f"--out must name a new .npz file, not {out}.")
    texts = read_all_lines(source)
    if not any(text.strip() for text in texts):
        raise JaxprobeError(f"{source} is empty.")
    lines, spans = np.arange(1, len(texts) + 1), None
    sentences = [Sentence(text if text.strip() else "") for text in texts]
    if values.spans:
        words = _all_words(texts) if values.spans == "words" else _read_words(values.spans, texts)
        lines, spans = np.array([word[0] for word in words]), [word[1:] for word in words]
        sentences = [Sentence(texts[line - 1], span=(start, end)) for line, start, end in words]

    from jaxprobe.encoders.base import EncoderOptions
    from jaxprobe.encoders.loading import open_encoder
    from jaxprobe.system.devices import keep_compilations_in, select_devices
    from jaxprobe.vectors.texts import encode_texts, encoding_budget

    name = parse_encoder_name(values.encoder)
    devices, cache_dir = select_devices(config.platform), cache_folder(config.cache_dir)
    keep_compilations_in(cache_dir)
    budget = encoding_budget(config.memory_limit)
    options = EncoderOptions(devices, config.dtype, cache_dir=cache_dir, memory_budget=budget)
    encoder = open_encoder(name, options).with_prompt(values.prompt or "")
    encoded = encode_texts(
        encoder.with_chat() if values.chat else encoder,
        name.label,
        sentences,
        layers=config.layers,
        pooling=config.pooling[0],
        site=config.site[0],
        language=values.language,
        cache_dir=cache_dir,
        budget=budget,
    )
    encoder.release()
    if not len(encoded.kept):
        raise JaxprobeError(f"No line of {source} gives any tokens.")
    # Written a layer at a time, which np.savez cannot do.
    with atomic_write(out) as file, zipfile.ZipFile(file, "w") as archive:
        _add_array(archive, "lines", lines[encoded.kept])
        if spans:
            _add_array(archive, "spans", np.array(spans)[encoded.kept])
        for layer, vectors in encoded.layers.items():
            _add_array(archive, f"layer_{layer}", vectors.read())
    skipped = len(sentences) - len(encoded.kept)
    left_out = (
        "words that have no piece or are cut off"
        if spans
        else "lines that are empty or give no tokens"
    )
    note = f" Skipped {skipped:,} {left_out}." if skipped else ""
    print(f"Wrote {len(encoded.kept):,} {'words' if spans else 'sentences'} to {out}.{note}")


def _all_words(texts: list[str]) -> list[tuple[int, int, int]]:
    return [
        (line, *word.span())
        for line, text in enumerate(texts, 1)
        for word in re.finditer(r"\S+", text)
    ]


def _read_words(name: str, texts: list[str]) -> list[tuple[int, int, int]]:
    path, words = Path(name).expanduser(), []
    for number, row in enumerate(read_all_lines(path), 1):
        if not row.strip():
            continue
        if not (found := re.fullmatch(r"(\d+)[\s,]+(\d+)[\s,]+(\d+)", row.strip())):
            raise fault_at(path, number, "write three whole numbers: LINE START END.")
        line, start, end = map(int, found.groups())
        if not (1 <= line <= len(texts) and start < end <= len(texts[line - 1])):
            raise fault_at(
                path, number, f"--input has no characters {start} to {end} in line {line}."
            )
        words.append((line, start, end))
    if not words:
        raise JaxprobeError(f"{path} is empty.")
    return words


def _add_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array(member, array)
