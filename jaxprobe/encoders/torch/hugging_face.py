"""Any text model that transformers knows, as an encoder.

transformers is handed the config and the tensors, and opens no weight file itself. So it runs
nothing from the repository, and computes with exactly what the fingerprint covers.
"""

import contextlib
import json
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import (
    EncodedBatch,
    EncoderOptions,
    Needed,
    Readout,
)
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.lora import TASK_HEAD
from jaxprobe.encoders.checkpoints.weight_files import some_of
from jaxprobe.encoders.edits import Edits
from jaxprobe.encoders.tokens.tokenizer import Tokenised, make_tokenizer
from jaxprobe.encoders.tokens.tokenizer_files import examine, load_tokenizer
from jaxprobe.encoders.torch import running
from jaxprobe.encoders.torch.running import Network, States, padded
from jaxprobe.encoders.torch.weights import bytes_of, seed_identity, seeded
from jaxprobe.encoders.transformer import PretrainedEncoder
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import digest
from jaxprobe.system.memory import default_memory_limit, format_size

# Tensors that hold no learnt weights, and those of a decoder, which is not run.
_NOT_WEIGHTS = re.compile(
    r".*\b(masked_bias|(attn|attention)\.bias|causal_mask|inv_freq|(position|token_type)_ids"
    r"|_float_tensor|version)|(.*\.)?decoder\..*|final_logits_bias|(\w+\.)?\w*(head|predictions)\..*"
)


class TransformersNetwork(Network):
    # Some architectures ignore the attention mask, and many tokenizers have no padding token.
    takes_padding = False

    def __init__(self, model: Any, trial_types: list[int], leading: int) -> None:
        """`trial_types` are the token types of a one-piece text, after `leading` special ones."""
        super().__init__()
        self.model, self._trial_types, self._leading = model, trial_types, leading

    def forward(self, sequences: Sequence[np.ndarray], deepest: int) -> Sequence[States]:
        ids = padded(sequences, 0, self.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        length = ids.shape[1]
        # As for XLNet's last token. Zeros are not passed: FlauBERT would take them for words.
        if any(self._trial_types):
            leading = self._leading
            middle = [self._trial_types[leading]] * (length - len(self._trial_types) + 1)
            types = [*self._trial_types[:leading], *middle, *self._trial_types[leading + 1 :]]
            inputs["token_type_ids"] = ids.new_tensor(types).expand_as(ids)
        return self.model(**inputs, output_hidden_states=True, return_dict=True).hidden_states


def read_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The entries of config.json that decide what the model computes."""
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        reason = (
            "It needs code from its repository, which jaxprobe never runs."
            if "auto_map" in checkpoint.config
            else "A newer transformers may have it."
        )
        raise JaxprobeError(
            f"{checkpoint.folder}: transformers has no architecture {kind!r}. {reason} "
            "You can compute its vectors yourself, and pass them as vectors:PATH."
        )
    if checkpoint.config.get("quantization_config"):
        raise JaxprobeError(f"{checkpoint.folder} is quantised. Use the unquantised model.")
    return checkpoint.settings


def load_model(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """The model without its task head, or an encoder-decoder's encoder; and tensors left out."""
    settings = read_settings(checkpoint)
    with _quietly(), failing_as(f"Cannot load {checkpoint.folder}"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.use_cache = False
        auto: Any = transformers.AutoModel
        if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            auto = transformers.AutoModelForTextEncoding
        if config.model_type == "t5gemma":
            config.is_encoder_decoder = False  # or its class for the encoder alone refuses it
        choices = {"dtype": dtype, "attn_implementation": "eager"}
        if checkpoint.seed is not None:
            with seeded(checkpoint.seed):
                return _text_part(auto.from_config(config, **choices)), []
        with torch.device("meta"):
            outline = auto.from_config(config, **choices)
        model, report = type(outline).from_pretrained(
            None,
            config=config,
            state_dict={name: _tensor(checkpoint.read(name), dtype) for name in checkpoint.shapes},
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
            **choices,
        )
    return _text_part(model), _check_report(checkpoint, outline, report)


def _text_part(model: Any) -> Any:
    return (model.get_encoder() if model.config.is_encoder_decoder else model).eval()


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(dtype)
    tensor = torch.from_numpy(array)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _check_report(checkpoint: Checkpoint, model: Any, report: dict[str, Any]) -> list[str]:
    """transformers only warns of these faults. Returns the tensors that may or may not be one."""
    # Frozen parameters are tables that the model computes for itself, such as sinusoids.
    used = {id(weights) for weights in _text_part(model).parameters() if weights.requires_grad}
    parameters = model.named_parameters(remove_duplicate=False)
    needed = {name for name, weights in parameters if id(weights) in used and "pooler" not in name}
    if missing := needed.intersection(report["missing_keys"]):
        raise JaxprobeError(f"{checkpoint.folder} lacks the tensors {some_of(missing)}.")
    if misshapen := needed.intersection(name for name, *_ in report["mismatched_keys"]):
        raise JaxprobeError(
            f"{checkpoint.folder}: the shapes of {some_of(misshapen)} do not fit config.json."
        )

    def in_any_layer(name: str) -> str:
        return re.sub(r"\.\d+\.", ".", name.removeprefix(f"{model.base_model_prefix}."))

    kinds = set(map(in_any_layer, needed))
    stacks = tuple({name.partition(".0.")[0] + "." for name in needed if ".0." in name})
    unplaced = [
        name
        for name in report["unexpected_keys"]
        if in_any_layer(name) in kinds
        or not (TASK_HEAD.fullmatch(name) or _NOT_WEIGHTS.fullmatch(name))
    ]
    # Within the stack of layers, it is no task head: the model was trained with it.
    if surplus := [
        name
        for name in unplaced
        if in_any_layer(name) in kinds
        or name.removeprefix(f"{model.base_model_prefix}.").startswith(stacks)
    ]:
        raise JaxprobeError(
            f"{checkpoint.folder} holds {some_of(surplus)}, which config.json has no place for. "
            "If the model needs code of its own, hand jaxprobe a function that runs it."
        )
    return unplaced


@contextlib.contextmanager
def failing_as(message: str) -> Iterator[None]:
    """Hundreds of architectures raise errors of every kind."""
    try:
        yield
    except JaxprobeError:
        raise
    except Exception as error:
        raise JaxprobeError(f"{message}: {first_line(error)}") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    log = transformers.utils.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()


_TRIAL_TEXT = "This sentence has seven words in it."
# For a model with relative positions whose tokenizer states no limit.
_DEFAULT_MAX_TOKENS = 512
_NO_LIMIT = 10**9


class TransformersEncoder(PretrainedEncoder):
    """It is loaded and tried once on opening, and again to encode. It then keeps its weights."""

    backend = "torch"

    def __init__(self, checkpoint: Checkpoint, options: EncoderOptions) -> None:
        read_settings(checkpoint)
        super().__init__(checkpoint)
        self._options, self._dtype = options, getattr(torch, options.dtype)
        raw = load_tokenizer(checkpoint.tokenizer_folder)
        shortest = raw.num_special_tokens_to_add() + 1
        trial = raw("a a", truncation=True, max_length=shortest)
        self._trial_types = trial.get("token_type_ids", [])
        splitter, facts = examine(raw, checkpoint.tokenizer_folder)
        self._refuse_if_too_large()
        model, self._unplaced = load_model(checkpoint, self._dtype)
        network = TransformersNetwork(model, self._trial_types, facts.leading)
        self.max_tokens = _max_tokens(model, raw)
        self.tokenizer = make_tokenizer(splitter, facts, self.max_tokens)
        self.uses_language = self.tokenizer.uses_language
        self._vocabulary_size = getattr(model.config.get_text_config(), "vocab_size", facts.size)
        # Some models lack rows for added tokens, which matters only if a sentence has one.
        self._refuse_ids_up_to(facts.size_without_added - 1)
        with failing_as(f"{checkpoint.folder} cannot encode plain text"):
            self._widths, self.causal = self._try_out(network)
        self._weight_bytes = bytes_of(network)
        # Holds the network once it has encoded. Copies with a prompt share it.
        self._resident: list[TransformersNetwork] = []
        self.depth = len(self._widths) - 1
        self.tokens_per_device = running.tokens_per_batch(
            options, running.choose_device(options.devices)
        )
        self.arithmetic = running.FLOAT32 if self._dtype == torch.float32 else "bfloat16-default"
        weights = checkpoint.fingerprint(options.cache_dir)
        identity = checkpoint.transformers_identity(weights, seed_identity(checkpoint.seed))
        self.fingerprint = digest(*identity, self.tokenizer.fingerprint)

    def _layer_width(self, readout: Readout) -> int:
        if readout.layer != "mean":
            return self._widths[readout.layer]
        if len(set(self._widths[1:])) > 1:
            raise JaxprobeError(
                f"The layers of {self.checkpoint.folder} differ in width, so they have no mean."
            )
        return self._widths[-1]

    def memory_needed(self) -> int:
        # Every layer's states, and one layer's attention and feed-forward activations.
        per_token = 4 * (sum(self._widths) + 16 * max(self._widths))
        loading = max(self._weight_bytes, self._stored_bytes())
        return loading + per_token * running.tokens_per_batch(self._options)

    def plan_note(self) -> str:
        return f"weights {format_size(self._weight_bytes)}, held whole"

    def resident_bytes(self) -> int:
        return self._weight_bytes if self._resident else 0

    def prepare(self, readouts: Sequence[Readout]) -> None:
        self._network()

    def release(self) -> None:
        super().release()
        self._resident.clear()

    def notices(self, languages: Sequence[str]) -> list[str]:
        notices = super().notices(languages)
        if self.checkpoint.config.get("n_langs", 1) > 1:
            notices.append("runs without its language embeddings.")
        if self._unplaced:
            notices.append(
                f"runs without its tensors {some_of(self._unplaced)}, which transformers has no "
                "place for. That is right only if they belong to a task head."
            )
        return notices

    def _network(self) -> TransformersNetwork:
        with self._loading:
            if not self._resident:
                model, _ = load_model(self.checkpoint, self._dtype)
                leading = self.tokenizer.facts.leading
                self._resident.append(TransformersNetwork(model, self._trial_types, leading))
            return self._resident[0]

    def forward(
        self,
        tokenised: Tokenised,
        reads: Sequence[Readout],
        edits: Edits | None = None,
        needed: Needed = None,
    ) -> Iterator[tuple[int, EncodedBatch]]:
        self._refuse_ids_up_to(tokenised.ids.max(initial=0))
        network, ids = self._network(), tokenised.sequences()
        for batch in running.encode_by_length(
            network, ids, reads, self.depth, self._options, needed, tokenised
        ):
            tokens = int(tokenised.lengths[np.unique(tokenised.texts[batch.indices])].sum())
            self.real_tokens += tokens
            self.token_slots += tokens
            yield 0, batch

    def _stored_bytes(self) -> int:
        shapes = self.checkpoint.shapes.values() if self.checkpoint.seed is None else []
        return sum(map(math.prod, shapes)) * self._dtype.itemsize

    def _refuse_if_too_large(self) -> None:
        if (size := self._stored_bytes()) > (free := default_memory_limit()):
            advice = " --dtype=bfloat16 halves that." if self._dtype == torch.float32 else ""
            raise JaxprobeError(
                f"{self.checkpoint.folder} needs {format_size(size)} of memory to load, "
                f"and there is {format_size(free)}.{advice}"
            )

    def _refuse_ids_up_to(self, highest: int) -> None:
        if highest >= self._vocabulary_size:
            raise JaxprobeError(
                f"{self.checkpoint.folder}: the tokenizer has {self.tokenizer.facts.size} pieces, "
                f"but the model only {self._vocabulary_size}."
            )

    @torch.no_grad()
    def _try_out(self, network: TransformersNetwork) -> tuple[list[int], bool]:
        """Each layer's width, and whether the first token's state ignores the later tokens."""
        [ids] = self.tokenizer.token_ids([Sentence(_TRIAL_TEXT)])
        altered = np.append(ids[0], ids[1:] // 2)
        layers = network([ids, altered], 0)
        if len(layers) < 2 or any(states.shape[:-1] != (2, len(ids)) for states in layers):
            raise ValueError("its layers do not each give one state per token.")
        first, other = layers[-1][:, 0]
        return [states.shape[-1] for states in layers], torch.allclose(first, other, atol=1e-6)


def _max_tokens(model: Any, tokenizer: Any) -> int:
    for name, table in model.named_modules():
        # RoBERTa's kin number their positions from just past the padding id.
        is_offset = isinstance(table, torch.nn.Embedding) and table.padding_idx is not None
        if is_offset and name.endswith("position_embeddings"):
            return table.num_embeddings - table.padding_idx - 1
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limits = (positions, tokenizer.model_max_length, _DEFAULT_MAX_TOKENS)
    return next(int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT)
