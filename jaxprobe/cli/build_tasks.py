"""Builds the nine sentence tasks from CoNLL-U, raw text or WikiExtractor output."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from jaxprobe.building.builder import (
    Build,
    build_tasks,
    check_folder,
    with_same_sizes,
    write_build,
)
from jaxprobe.building.store import LENGTHS
from jaxprobe.cli import config_flags
from jaxprobe.data.languages import base_language, distinct_codes, language_code, variety_code
from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES, TASK_FILES
from jaxprobe.data.treebanks.files import Input, find_inputs, read_trees
from jaxprobe.data.treebanks.raw_text import Parser
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.progress import say

_FEWEST_SENTENCES = 120


def define_flags(values: flags.FlagValues) -> None:
    for name, help_text in {
        "input": "Files or folders of CoNLL-U, raw text, WikiExtractor output or TFDS's "
        "universal_dependencies, as PATH[,PATH].",
        "language": "The text's language, or a list if the input has a folder for each.",
        "out": "The folder to write. Each language gets a folder in it.",
        "udpipe_model": "For raw text: a UDPipe model file, or one per language, in order.",
    }.items():
        flags.DEFINE_string(name, None, help_text, flag_values=values)
    flags.DEFINE_integer(
        "sentences",
        100_000,
        "At most this many per training split, and a tenth as many in each other split.",
        lower_bound=_FEWEST_SENTENCES,
        flag_values=values,
    )
    flags.DEFINE_integer("seed", 0, "Decides the sample, splits and edits.", flag_values=values)
    flags.DEFINE_boolean(
        "same_sizes",
        False,
        "Cut each task to its smallest size among the languages.",
        flag_values=values,
    )


def execute(values: flags.FlagValues) -> None:
    config_flags.require(values, "input", "language", "out")
    names = _languages(values.language)
    languages = list(names.values())
    if values.same_sizes and len(languages) < 2:
        raise JaxprobeError("--same_sizes needs several languages, such as --language=en,fr.")
    out = Path(values.out).expanduser()
    found = find_inputs(_paths(values.input), list(names))
    inputs = {names[code]: sources for code, sources in found.items()}
    parsers = _parsers(inputs, _paths(values.udpipe_model) if values.udpipe_model else [])
    for language in languages:
        check_folder(out / language)

    failures = []

    def each_build() -> Iterator[Build]:
        for language in languages:
            say(f"Reading the {language} input")
            set_aside: Counter[str] = Counter()
            trees = read_trees(inputs[language], parsers.get(language), LENGTHS, set_aside)
            build = build_tasks(trees, language, values.seed, values.sentences)
            build.corpus.update(set_aside)
            if build.tasks:
                yield build
            else:
                failures.append(
                    f"Nothing was written for {language}: {build.corpus['usable']:,} distinct "
                    "sentences of 5 to 28 words are too few for any task."
                )

    for build in with_same_sizes(list(each_build())) if values.same_sizes else each_build():
        write_build(out / build.language, build, [source.path for source in inputs[build.language]])
        print(_summary(build, out / build.language), flush=True)
    if failures:
        raise JaxprobeError(" ".join(failures))


def _languages(spellings: str) -> dict[str, str]:
    """For each language's full code, the one that names its folder."""
    codes = []
    for spelling in spellings.split(","):
        if not language_code(spelling):
            raise JaxprobeError(f"--language: {spelling!r} is not a language code or name.")
        codes.append(variety_code(spelling) or "")
    names = [distinct_codes(codes)[code] for code in codes]
    for name in names:
        if names.count(name) > 1:
            raise JaxprobeError(f"--language names {name} twice.")
    return dict(zip(codes, names, strict=True))


def _paths(value: str) -> list[Path]:
    with contextlib.suppress(OSError):  # a long list is no file name
        if (whole := Path(value).expanduser()).exists():  # a name may hold a comma
            return [whole]
    if not all(parts := [part.strip() for part in value.split(",")]):
        raise JaxprobeError(f"The list {value!r} has an empty path.")
    return [Path(part).expanduser() for part in parts]


def _parsers(inputs: dict[str, list[Input]], models: list[Path]) -> dict[str, Parser]:
    raw = {
        language: texts[0]
        for language, found in inputs.items()
        if (texts := [source.path for source in found if source.format == "text"])
    }
    if raw and not models:
        raise JaxprobeError(
            f"{next(iter(raw.values()))} is not CoNLL-U. To parse it as raw text, give "
            "--udpipe_model."
        )
    if len(models) != len(raw):
        raise JaxprobeError(
            "--udpipe_model needs one model for each language that has raw text "
            f"({', '.join(raw) or 'none does'}), and names {len(models)}."
        )
    return {
        language: Parser(model, base_language(language))
        for language, model in zip(raw, models, strict=True)
    }


def _summary(build: Build, folder: Path) -> str:
    counts = ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in build.corpus.items())
    lines = [f"{folder}: {counts}", f"  {'':<10}{'classes':>8}{'train':>9}{'valid.':>8}{'test':>8}"]
    for name in TASK_FILES:
        if name in build.skipped:
            lines.append(f"  {name:<10}skipped: {build.skipped[name]}")
            continue
        task = build.tasks[name]
        train, validation, test = task.sizes.values()
        note = "  too small for a reliable score" if test < ENOUGH_TEST_SENTENCES else ""
        lines.append(
            f"  {name:<10}{len(task.labels):>8,}{train:>9,}{validation:>8,}{test:>8,}{note}"
        )
    return "\n".join(lines)
