"""Reading a tokenizer's files as transformers does, and questioning what comes of it."""

import contextlib
import importlib.metadata
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from jaxprobe.encoders.checkpoints.memo import Memo
from jaxprobe.encoders.checkpoints.weight_files import read_json
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import file_digest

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
    # How many special tokens go before and after a text.
    leading: int
    trailing: int
    cuts_left: bool
    splits_special_tokens: bool
    stated_limit: int
    # The id of each language's token, and the token that the tokenizer adds if left to itself.
    language_ids: dict[str, int]
    default_language: str | None
    file_digests: dict[str, str]
    notices: list[str]


def read_tokenizer(folder: Path, cache_dir: Path | None) -> tuple[Any, TokenizerFacts]:
    """As `examine(load_tokenizer(folder))`, but mostly without the seconds that importing takes."""
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    files = [Path(__file__), *sorted(path for path in folder.iterdir() if path.is_file())]
    memo = Memo(cache_dir, versions, files)
    if stored := memo.read():
        return tokenizers.Tokenizer.from_str(stored["splitter"]), TokenizerFacts(**stored["facts"])
    splitter, facts = examine(load_tokenizer(folder), folder)
    if isinstance(splitter, tokenizers.Tokenizer) and memo.can_be_kept:
        with contextlib.suppress(Exception):  # a part that is written in Python cannot be saved
            text = splitter.to_str()
            # A score that came back with another last digit could break a tie the other way.
            if tokenizers.Tokenizer.from_str(text).to_str() == text:
                memo.write({"splitter": text, "facts": facts._asdict()})
    return splitter, facts


def load_tokenizer(folder: Path) -> Any:
    """transformers' own object. Not tokenizer.json alone: tokenizer_config.json overrides it."""
    tokenizer = _from_pretrained(folder)
    # Without vocabulary files, transformers quietly builds a tokenizer that knows no words.
    needs_files = bool(tokenizer.vocab_files_names)
    if needs_files and len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise JaxprobeError(
            f"{folder} has no tokenizer files. Save the tokenizer with the model, or take another "
            "model's with +tokenizer=MODEL."
        )
    if _lowers_a_cased_vocabulary(tokenizer) and not _asks_for_lower_case(folder):
        return _from_pretrained(folder, do_lower_case=False)  # only BERT's default asked for it
    return tokenizer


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
        splitter.no_truncation()
        trial = splitter.encode(AWKWARD_TEXT)
        if trial.ids != public_ids:
            raise JaxprobeError(
                f"{folder}: {type(tokenizer).__name__} edits the text or its pieces in Python, "
                "which jaxprobe does not follow. +tokenizer=MODEL takes another model's."
            )
        is_special = [sequence is None for sequence in trial.sequence_ids]
    else:
        splitter = tokenizer
        is_special = [piece != -1 for piece in tokenizer.build_inputs_with_special_tokens([-1])]
    notices = []
    if _lowers_a_cased_vocabulary(tokenizer):
        notices.append("lowers the case of its text (do_lower_case), yet its vocabulary is cased.")
    language_ids, default_language = _language_tokens(tokenizer)
    return splitter, TokenizerFacts(
        size=len(tokenizer),
        size_without_added=tokenizer.vocab_size,
        unknown_id=tokenizer.unk_token_id,
        leading=is_special.index(False),
        trailing=is_special[::-1].index(False),
        cuts_left=tokenizer.truncation_side == "left",
        splits_special_tokens=bool(tokenizer.split_special_tokens),
        stated_limit=int(tokenizer.model_max_length),
        language_ids=language_ids,
        default_language=default_language,
        file_digests={n: file_digest(folder / n) for n in names if (folder / n).exists()},
        notices=notices,
    )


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
