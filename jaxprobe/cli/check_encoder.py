"""Compares an encoder's vectors with those of an independent implementation."""

from pathlib import Path

from absl import flags

from jaxprobe.cli import config_flags
from jaxprobe.config.loading import validate
from jaxprobe.config.settings import Config
from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.data.io.text import read_all_lines, read_lines
from jaxprobe.data.languages import language_code
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.errors import JaxprobeError

_CONFIG_FLAGS = ("platform", "cache_dir")
_AWKWARD_TEXT = " “Don't,” said Dr. Zoë—twice…  3,5 % (ﬁne)! ሰላም 🙂\n"
_SENTENCES_IN_ALL = 30
# Enough words to be cut by a model that takes 512 tokens.
_LONG_TEXT_WORDS = 600


def define_flags(values: flags.FlagValues) -> None:
    for name, help_text in {
        "encoder": "A trained model, named as in run's --encoders.",
        "input": "A text file with one sentence a line. By default, bundled ones in 15 languages.",
        "language": "The language of --input, or the only one to take bundled sentences as.",
    }.items():
        flags.DEFINE_string(name, None, help_text, flag_values=values)
    config_flags.define(values, _CONFIG_FLAGS)


def execute(values: flags.FlagValues) -> None:
    config_flags.require(values, "encoder")
    config = validate(Config, config_flags.overrides(values, _CONFIG_FLAGS))
    name = parse_encoder_name(values.encoder)
    language = language_code(values.language) if values.language else ""
    if language is None:
        raise JaxprobeError(f"{values.language!r} is not a language code or name.")
    if name.kind == "elmo" and not language:
        raise JaxprobeError("ELMo has a model for each language. Choose one with --language.")
    if values.input:
        lines = read_all_lines(Path(values.input).expanduser())
        sentences = [Sentence(line, language) for line in lines]
    else:
        sentences = _bundled_sentences(language)

    from jaxprobe.encoders.base import EncoderOptions
    from jaxprobe.encoders.parity import TOLERANCE, check_encoder
    from jaxprobe.system.devices import select_devices
    from jaxprobe.vectors.cache import cache_folder

    devices = select_devices(config.platform)
    options = EncoderOptions(devices, cache_dir=cache_folder(config.cache_dir))
    check = check_encoder(name, options, sentences)
    print(f"{name.label} ({check.backend}) against {check.reference}, {check.sentences} sentences.")
    print("The largest difference in any pooling, as a share of the layer's largest value:")
    for layer, difference in check.differences.items():
        print(f"  layer {layer:<5}{difference:.1e}")
    if not all(difference < TOLERANCE for difference in check.differences.values()):
        raise JaxprobeError(
            f"{name.label} does not match {check.reference} within {TOLERANCE:.0e}."
        )
    print(f"They match: {max(check.differences.values()):.1e} is within {TOLERANCE:.0e}.")


def _bundled_sentences(language: str) -> list[Sentence]:
    paths = sorted(SAMPLE_FOLDER.glob("*.txt"))
    paths = [path for path in paths if path.stem == language] or paths
    sentences = [
        Sentence(text, language or path.stem)
        for path in paths
        for number, text in read_lines(path)
        if number <= _SENTENCES_IN_ALL // len(paths)
    ]
    words = " ".join(sentence.text for sentence in sentences).split() * _LONG_TEXT_WORDS
    extras = (_AWKWARD_TEXT, " ".join(words[:_LONG_TEXT_WORDS]))
    return sentences + [Sentence(text, sentences[0].language) for text in extras]
