"""Raw text: finding its paragraphs, and parsing them with UDPipe."""

import html
import itertools
import json
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from jaxprobe.data.io.text import fault_at, read_lines
from jaxprobe.data.treebanks.conllu import ROOT, Tree
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.progress import say

_LINES_INSPECTED = 1000
_WIDEST_WRAP = 120
_MOST_LINES_JOINED = 1000


def read_paragraphs(path: Path) -> Iterator[str]:
    lines = ((number, line.strip()) for number, line in read_lines(path))
    start = list(
        itertools.islice(itertools.dropwhile(lambda row: not row[1], lines), _LINES_INSPECTED)
    )
    if not start:
        raise JaxprobeError(f"{path} is empty.")
    lines = (row for row in itertools.chain(start, lines))
    paragraphs: Iterable[str]
    if start[0][1].startswith("<doc "):
        paragraphs = map(html.unescape, _document_lines(lines))
    elif start[0][1].startswith('{"'):
        paragraphs = map(html.unescape, _json_lines(path, lines))
    elif start[0][1].startswith(("<mediawiki", "<?xml")):
        raise fault_at(
            path, start[0][0], "this is XML, not text. Run WikiExtractor on a dump first."
        )
    elif _is_wrapped([line for _, line in start]):
        say(f"{path} is wrapped at a fixed width, so only blank lines end its paragraphs.")
        paragraphs = _joined(line for _, line in lines)
    else:
        paragraphs = (line for _, line in lines)
    return filter(None, (" ".join(paragraph.split()) for paragraph in paragraphs))


def _document_lines(lines: Iterator[tuple[int, str]]) -> Iterator[str]:
    for _, line in lines:
        if line.startswith("<doc "):
            next(lines, None)  # the title
        elif line != "</doc>":
            yield line


def _json_lines(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[str]:
    for number, line in lines:
        try:
            text = json.loads(line)["text"] if line else ""
            text.encode()  # JSON can spell half of a surrogate pair
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise fault_at(path, number, 'expected a JSON object with a "text".') from error
        yield from text.split("\n")


def _is_wrapped(lines: Sequence[str]) -> bool:
    """Whether most lines stop near one margin, in the middle of a sentence."""
    width = max(map(len, lines))
    continued = [line for line, following in itertools.pairwise(lines) if line and following]
    broken = sum(len(line) >= 0.75 * width and line[-1].isalnum() for line in continued)
    return width <= _WIDEST_WRAP and broken > max(2, len(continued) / 2)


def _joined(lines: Iterable[str]) -> Iterator[str]:
    for _, group in itertools.groupby(lines, key=bool):
        while paragraph := list(itertools.islice(group, _MOST_LINES_JOINED)):
            yield " ".join(paragraph)


class Parser:
    def __init__(self, model: Path, language: str) -> None:
        try:
            from sacremoses import MosesTokenizer
            from ufal import udpipe
        except ImportError as error:
            raise JaxprobeError(
                'Raw text needs UDPipe and Moses. In the checkout, run: pip install ".[udpipe]"'
            ) from error
        self._udpipe, self._path = udpipe, model
        if not model.is_file():
            raise JaxprobeError(f"There is no UDPipe model at {model}.")
        self._model = udpipe.Model.load(str(model))
        if self._model is None:
            raise JaxprobeError(f"{model} is damaged, or is not a UDPipe 1 model.")
        self._segmenter = self._model.newTokenizer(udpipe.Model.DEFAULT)
        if self._segmenter is None:
            raise JaxprobeError(f"{model} has no tokenizer, so it cannot find sentences.")
        # Moses falls back on its English abbreviations for a language that it does not know.
        self._moses = MosesTokenizer(lang=language)
        self._parse(("A", "trial", "."))

    def trees(self, paragraph: str, lengths: Container[int]) -> Iterator[Tree]:
        """Parsing is slow, so sentences of other lengths are only tokenised."""
        for text in self._segment(unicodedata.normalize("NFC", paragraph)):
            if forms := tuple(self._moses.tokenize(text, escape=False)):
                tree = self._parse(forms) if len(forms) in lengths else Tree(forms)
                yield tree.spaced_as(text)

    def _segment(self, paragraph: str) -> Iterator[str]:
        self._segmenter.setText(paragraph)
        sentence, error = self._udpipe.Sentence(), self._udpipe.ProcessingError()
        while self._segmenter.nextSentence(sentence, error):
            yield sentence.getText()
            sentence = self._udpipe.Sentence()
        if error.occurred():
            raise JaxprobeError(f"{self._path} cannot find sentences: {error.message}")

    def _parse(self, forms: tuple[str, ...]) -> Tree:
        sentence, error = self._udpipe.Sentence(), self._udpipe.ProcessingError()
        for form in forms:
            sentence.addWord(form)
        for step in (self._model.tag, self._model.parse):
            if not step(sentence, self._udpipe.Model.DEFAULT, error):
                raise JaxprobeError(f"{self._path} cannot tag and parse: {error.message}")
        words = list(sentence.words)[1:]  # the first stands for the root
        heads = tuple(word.head - 1 for word in words)
        if heads.count(ROOT) != 1:
            return Tree(forms)
        return Tree(
            forms,
            tuple(word.upostag for word in words),
            tuple(word.feats for word in words),
            heads,
            tuple(word.deprel for word in words),
        )
