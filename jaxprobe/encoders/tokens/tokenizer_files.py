"""Reading a tokenizer's files as transformers does, and questioning what comes of it."""

import contextlib
import functools
import importlib.metadata
import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from jaxprobe.encoders.checkpoints.memo import Memo
from jaxprobe.encoders.checkpoints.weight_files import read_json
from jaxprobe.encoders.tokens.layout import FIRST, SECOND, Template
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import file_digest
from jaxprobe.system.helpers import call_in_helper

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
)
# Part of the fingerprint, to notice a library that reads the same files differently.
AWKWARD_TEXT = "Don't  ÅÉñ e\u0301 ﬁ Ａ ß İ\tЙё, क़्षि 中文 한글 ؟ 12,5\u00a0\u200b🙂 <mask> [MASK]!"
_USUAL_CLASSES = {"bert": "BertTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
_LANGUAGE_TOKEN = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}|__[a-z]{2,3}(_[A-Z][a-z]{3})?__")
# A cased vocabulary has capitals in about a third of its words, and an uncased one in next to none.
_CASED_SHARE = 0.05


class TokenizerFacts(NamedTuple):
    """All that is needed of transformers' tokenizer, apart from what splits the text."""

    size: int
    size_without_added: int
    unknown_id: int | None
    mask_id: int | None
    start_id: int | None
    # The `Template` of a sentence and that of a pair, and whether the model is given their types.
    templates: list[Any]
    gives_types: bool
    # The chat template, and the special tokens that it may name.
    chat: dict[str, Any] | None
    # Whether transformers, left to itself, would split text otherwise than tokenizer.json says.
    was_restored: bool
    cuts_left: bool
    splits_special_tokens: bool
    stated_limit: int
    # The id of each language's token, and the token that the tokenizer adds if left to itself.
    language_ids: dict[str, int]
    default_language: str | None
    file_digests: dict[str, str]
    notices: list[str]

    @property
    def leading(self) -> int:
        """How many special tokens go before a sentence."""
        return Template(*self.templates[0]).run_lengths()[0]

    @property
    def trailing(self) -> int:
        return Template(*self.templates[0]).run_lengths()[2]


def read_tokenizer(folder: Path, cache_dir: Path | None) -> tuple[Any, TokenizerFacts]:
    """As `examine(load_tokenizer(folder))`, but mostly without the seconds that importing takes."""
    memo = _memo(folder, cache_dir)
    if stored := memo.read():
        return _parsed(
            stored["splitter"], stored["facts"]["splits_special_tokens"]
        ), TokenizerFacts(**stored["facts"])
    splitter, facts = examine(load_tokenizer(folder), folder)
    if isinstance(splitter, tokenizers.Tokenizer) and memo.can_be_kept:
        with contextlib.suppress(Exception):  # a part that is written in Python cannot be saved
            text = splitter.to_str()
            # A score that came back with another last digit could break a tie the other way.
            if (parsed := _parsed(text, facts.splits_special_tokens)).to_str() == text:
                memo.write({"splitter": text, "facts": facts._asdict()})
                return parsed, facts
    return splitter, facts


def read_in_helper(folder: Path, cache_dir: Path | None) -> None:
    """Has another process import transformers, and leave a new tokenizer for `read_tokenizer`."""
    if "transformers" not in sys.modules and (folder / "tokenizer.json").exists():
        memo = _memo(folder, cache_dir)
        if memo.can_be_kept and not memo.was_written:
            call_in_helper(f"{__name__}:_remember", folder, cache_dir)


def _remember(folder: Path, cache_dir: Path | None) -> None:
    read_tokenizer(folder, cache_dir)


def _memo(folder: Path, cache_dir: Path | None) -> Memo:
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    files = [Path(__file__), *sorted(path for path in folder.iterdir() if path.is_file())]
    return Memo(cache_dir, versions, files)


@functools.lru_cache(maxsize=2)
def _parsed(text: str, splits_special_tokens: bool) -> Any:
    """Encoders share it, so none may change its settings."""
    splitter = tokenizers.Tokenizer.from_str(text)
    splitter.encode_special_tokens = splits_special_tokens
    return splitter


def load_tokenizer(folder: Path) -> Any:
    """transformers' own object, which splits text as tokenizer.json says."""
    tokenizer = _from_pretrained(folder)
    # Without vocabulary files, transformers quietly builds a tokenizer that knows no words.
    needs_files = bool(tokenizer.vocab_files_names)
    if needs_files and len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise JaxprobeError(
            f"{folder} has no tokenizer files. Save the tokenizer with the model, or take another "
            "model's with +tokenizer=MODEL."
        )
    if _lowers_a_cased_vocabulary(tokenizer) and not _asks_for_lower_case(folder):
        tokenizer = _from_pretrained(folder, do_lower_case=False)  # only BERT's default asked
    if tokenizer.is_fast and (stated := _settings(folder, "tokenizer.json")):
        tokenizer.was_restored = _restore(tokenizer.backend_tokenizer, stated)
    return tokenizer


def _restore(splitter: Any, stated: dict[str, Any]) -> bool:
    """transformers' classes put in stages of their own. Returns whether any had to be undone."""
    stages = ("normalizer", "pre_tokenizer", "decoder")
    outline = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    own = tokenizers.Tokenizer.from_str(json.dumps(outline | {s: stated.get(s) for s in stages}))
    both = (splitter.normalizer, own.normalizer)
    if all(isinstance(stage, tokenizers.normalizers.BertNormalizer) for stage in both):
        own.normalizer = (
            splitter.normalizer
        )  # tokenizer_config.json has the say on case and accents

    def state(stage: Any) -> bytes | None:
        return None if stage is None else re.sub(rb'"trim_offsets":\w+', b"", stage.__getstate__())

    differs = any(state(getattr(own, s)) != state(getattr(splitter, s)) for s in stages[:2])
    for stage in stages if differs else ():
        setattr(splitter, stage, getattr(own, stage))
    return differs


def examine(tokenizer: Any, folder: Path) -> tuple[Any, TokenizerFacts]:
    """What splits the text: the tokenizers library's object, or else transformers' own."""
    _refuse_sampling(tokenizer, folder)
    names = list(TOKENIZER_FILES)
    if not (tokenizer.is_fast and (folder / "tokenizer.json").exists()):
        names += tokenizer.vocab_files_names.values()
    if tokenizer.is_fast:
        splitter = tokenizer.backend_tokenizer
        public_ids = tokenizer(AWKWARD_TEXT, verbose=False).input_ids
        splitter.no_padding()
        splitter.encode_special_tokens = bool(tokenizer.split_special_tokens)
        splitter.no_truncation()
        if splitter.encode(AWKWARD_TEXT).ids != public_ids:
            raise JaxprobeError(
                f"{folder}: {type(tokenizer).__name__} edits the text or its pieces in Python, "
                "which jaxprobe does not follow. +tokenizer=MODEL takes another model's."
            )
    else:
        splitter = tokenizer
    notices = []
    if _lowers_a_cased_vocabulary(tokenizer):
        notices.append("lowers the case of its text (do_lower_case), yet its vocabulary is cased.")
    language_ids, default_language = _language_tokens(tokenizer)
    template, start_id = tokenizer.chat_template, tokenizer.bos_token_id
    if isinstance(template, dict):
        template = template.get("default")
    return splitter, TokenizerFacts(
        size=len(tokenizer),
        size_without_added=tokenizer.vocab_size,
        unknown_id=tokenizer.unk_token_id,
        mask_id=tokenizer.mask_token_id,
        start_id=tokenizer.eos_token_id if start_id is None else start_id,
        templates=[_template(tokenizer, is_pair) for is_pair in (False, True)],
        gives_types="token_type_ids" in tokenizer.model_input_names,
        chat={"chat_template": template} | tokenizer.special_tokens_map if template else None,
        was_restored=getattr(tokenizer, "was_restored", False),
        cuts_left=tokenizer.truncation_side == "left",
        splits_special_tokens=bool(tokenizer.split_special_tokens),
        stated_limit=int(tokenizer.model_max_length),
        language_ids=language_ids,
        default_language=default_language,
        file_digests={n: file_digest(folder / n) for n in names if (folder / n).exists()},
        notices=notices,
    )


def _template(tokenizer: Any, is_pair: bool) -> Template:
    if tokenizer.is_fast:
        splitter = tokenizer.backend_tokenizer
        trial = splitter.encode(AWKWARD_TEXT, AWKWARD_TEXT if is_pair else None)
        size = len(splitter.encode(AWKWARD_TEXT, add_special_tokens=False))
        # Of each sentence's pieces, only the first stays, as a mark.
        marks = iter([FIRST, *[None] * (size - 1), SECOND, *[None] * (size - 1)])
        pairs = zip(trial.ids, trial.special_tokens_mask, strict=True)
        entries = [piece if is_special else next(marks) for piece, is_special in pairs]
        ids = [piece for piece in entries if piece is not None]
        types = list(itertools.compress(trial.type_ids, [piece is not None for piece in entries]))
    else:
        sentences = ([FIRST], [SECOND] if is_pair else None)
        ids = tokenizer.build_inputs_with_special_tokens(*sentences)
        types = tokenizer.create_token_type_ids_from_sequences(*sentences)
        types = [*types, *[0] * len(ids)][: len(ids)]  # some that give none miscount them
    return Template(ids, types) if SECOND in ids else Template([*ids, SECOND], [*types, 0])


def _from_pretrained(folder: Path, **settings: Any) -> Any:
    # Without PyTorch, transformers announces that "models won't be available". Ours are.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers  # takes seconds

    try:
        kind = getattr(transformers, _class_name(folder))
        return kind.from_pretrained(folder, trust_remote_code=False, **settings)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise JaxprobeError(
            f"Cannot load the tokenizer in {folder}: {first_line(error).rstrip('.')}. "
            "+tokenizer=MODEL takes another model's."
        ) from error


def _class_name(folder: Path) -> str:
    """AutoTokenizer imports PyTorch, which takes seconds, so the plainest cases go without it."""
    model, tokenizer = _settings(folder, "config.json"), _settings(folder, "tokenizer_config.json")
    usual = _USUAL_CLASSES.get(str(model.get("model_type")))
    is_plain = all(
        settings.get("tokenizer_class") in (None, usual) and "auto_map" not in settings
        for settings in (model, tokenizer)
    )
    return usual if usual and is_plain else "AutoTokenizer"


def _settings(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).exists() else {}


def _lowers_a_cased_vocabulary(tokenizer: Any) -> bool:
    if not getattr(tokenizer, "do_lower_case", False):
        return False
    pieces = (piece.lstrip("#▁") for piece in tokenizer.get_vocab())
    words = [piece for piece in pieces if piece.isalpha() and piece.lower() != piece.upper()]
    return sum(word != word.lower() for word in words) > _CASED_SHARE * len(words)


def _asks_for_lower_case(folder: Path) -> bool:
    normaliser = _settings(folder, "tokenizer.json").get("normalizer") or {}
    stated = _settings(folder, "tokenizer_config.json").get("do_lower_case")
    return bool(stated or normaliser.get("lowercase"))


def _refuse_sampling(tokenizer: Any, folder: Path) -> None:
    """These are for training: they split a text differently each time."""
    model = tokenizer.backend_tokenizer.model if tokenizer.is_fast else None
    sampling = getattr(tokenizer, "sp_model_kwargs", None) or {}
    for setting, is_on in {
        "dropout in tokenizer.json": getattr(model, "dropout", None),
        "alpha in tokenizer.json": getattr(model, "alpha", None),
        "enable_sampling in tokenizer_config.json": not model and sampling.get("enable_sampling"),
    }.items():
        if is_on:
            raise JaxprobeError(
                f"{folder}: {setting} splits the text at random, so a sentence would get another "
                "vector each time. Remove it in a copy, and name that with +tokenizer=."
            )


def _language_tokens(tokenizer: Any) -> tuple[dict[str, int], str | None]:
    """Those of a translation model, such as NLLB, mBART or M2M100."""
    if not (source := getattr(tokenizer, "src_lang", None)):
        return {}, None
    ids = getattr(tokenizer, "lang_code_to_id", None) or {
        token: number
        for token, number in tokenizer.get_added_vocab().items()
        if _LANGUAGE_TOKEN.fullmatch(token)
    }
    return (dict(ids), source) if source in ids else ({}, source)
