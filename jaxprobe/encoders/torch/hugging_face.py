"""Any text model that transformers knows, as an encoder.

transformers is handed the config and the tensors, and opens no weight file itself. So it runs
nothing from the repository, and computes with exactly what the fingerprint covers.
"""

import contextlib
import functools
import json
import math
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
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
    Site,
)
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.lora import TASK_HEAD
from jaxprobe.encoders.checkpoints.weight_files import some_of
from jaxprobe.encoders.edits import FIRING, STREAM, Edit, Edits, Variant, edited
from jaxprobe.encoders.tokens.tokenizer import Tokenised, make_tokenizer
from jaxprobe.encoders.tokens.tokenizer_files import examine, load_tokenizer
from jaxprobe.encoders.torch import running
from jaxprobe.encoders.torch.hooks import (
    Anatomy,
    Change,
    examine_model,
    hooked,
    states_in,
    with_states,
)
from jaxprobe.encoders.torch.running import Network, States, Stretches, padded
from jaxprobe.encoders.torch.weights import bytes_of, seed_identity, seeded
from jaxprobe.encoders.transformer import (
    Head,
    Predictions,
    PretrainedEncoder,
    no_head,
    scaled_length,
)
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import digest
from jaxprobe.system.memory import default_memory_limit, format_size

# Tensors that hold no learnt weights, and those of a decoder, which is not run.
_NOT_WEIGHTS = re.compile(
    r".*\b(masked_bias|(attn|attention)\.bias|causal_mask|inv_freq|(position|token_type)_ids"
    r"|_float_tensor|version)|(.*\.)?decoder\..*|final_logits_bias|(\w+\.)?\w*(head|predictions)\..*"
)
# The logits that the head computes at a time.
_MOST_LOGITS = 2**25
# While transformers loads a model, it turns off initialising and tying for the whole process.
_LOADING = threading.Lock()


class TransformersNetwork(Network):
    # Some architectures ignore the attention mask, and many tokenizers have no padding token.
    takes_padding = False

    def __init__(
        self, model: Any, trial_types: list[int], leading: int, has_head: bool = False
    ) -> None:
        """`trial_types` are the token types of a one-piece text, after `leading` special ones."""
        super().__init__()
        self.whole, self.has_head, self.anatomy = model, has_head, Anatomy()
        self._trial_types, self._leading = trial_types, leading
        self._has_grown = False

    @property
    def model(self) -> Any:
        """Without its head."""
        return self.whole.base_model if self.has_head else self.whole

    @property
    def blocks(self) -> list[Any]:
        return list(self.model.get_submodule(self.anatomy.blocks)) if self.anatomy.blocks else []

    def forward(self, sequences: Sequence[np.ndarray], deepest: int) -> Sequence[States]:
        return self.states(self.inputs(sequences))[0]["residual"]

    def inputs(self, sequences: Sequence[np.ndarray], types: Sequence[np.ndarray] = ()) -> Any:
        ids = padded(sequences, 0, self.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        # Zeros alone are not passed, and XLM and FlauBERT would take any types for words.
        if any(map(np.any, types)) and self.model.config.model_type not in ("xlm", "flaubert"):
            inputs["token_type_ids"] = padded(types, 0, self.device)
        elif any(self._trial_types):  # as for XLNet's last token
            leading = self._leading
            middle = [self._trial_types[leading]] * (ids.shape[1] - len(self._trial_types) + 1)
            row = [*self._trial_types[:leading], *middle, *self._trial_types[leading + 1 :]]
            inputs["token_type_ids"] = ids.new_tensor(row).expand_as(ids)
        return inputs

    def run(self, inputs: Any) -> Any:
        return self.model(**inputs, output_hidden_states=True, return_dict=True)

    def states(
        self,
        inputs: Any,
        sites: Sequence[Site] = (),
        changes: Mapping[int, Change] = {},
        replayed: Sequence[Any] = (),
    ) -> tuple[dict[Site, list[Any]], list[Any]]:
        """The residual, the stream and `sites` by layer; and each block's output, to replay."""
        if self._has_grown:  # a dynamic scaling keeps a long text's rotation until a short one
            self.model(input_ids=inputs["input_ids"][:1, :1])
        stated, scaled = _positions(self.model)
        self._has_grown = stated < inputs["input_ids"].shape[1] <= scaled
        blocks, places = self.blocks, {site: self.anatomy.sites[site] for site in sites}
        with hooked(blocks, places, changes, replayed) as (found, outputs):
            output = self.run(inputs)
        layers = range(len(blocks) + 1)
        states = {site: [found.get((layer, site)) for layer in layers] for site in (STREAM, *sites)}
        top = output.get("last_hidden_state", output.hidden_states[-1])
        if not blocks:
            states[STREAM] = [*output.hidden_states[:-1], top]
        return states | {"residual": [*states[STREAM][:-1], top]}, outputs

    def logits(self, stream: torch.Tensor) -> torch.Tensor:
        """The model's own final norm and head, whatever they are, with `stream` put before them."""
        last = self.blocks[-1] if self.anatomy.blocks else self.model
        ids = torch.zeros((1, 1), dtype=torch.int64, device=self.device)

        def replace(_: Any, __: Any, output: Any) -> Any:
            return with_states(output, stream[:, None].to(states_in(output)))

        with last.register_forward_hook(replace):
            return self.whole(input_ids=ids, return_dict=True).logits[:, 0].float()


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
    if checkpoint.config.get("n_langs", 1) > 1 and checkpoint.config.get("use_lang_emb", True):
        raise JaxprobeError(
            f"{checkpoint.folder} has language embeddings, which jaxprobe adds only in a masked "
            "XLM model. Hand jaxprobe a function that runs it, and that takes `language`."
        )
    return checkpoint.settings


def load_model(
    checkpoint: Checkpoint, dtype: torch.dtype, with_head: Any = None
) -> tuple[Any, list[str]]:
    """The bare model, or an encoder-decoder's encoder; and the tensors left out.

    `with_head` is one of transformers' Auto classes, for a model that keeps that head.
    """
    settings = read_settings(checkpoint)
    with _LOADING, _quietly(), failing_as(f"Cannot load {checkpoint.folder}"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.use_cache = False
        auto: Any = transformers.AutoModel
        if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            auto = transformers.AutoModelForTextEncoding
        auto = with_head or auto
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
            self._widths, self.causal, corrections = self._try_out(network)
        self._anatomy = network.anatomy
        self._weight_bytes = bytes_of(network)
        # Holds the network once it has encoded. Copies with a prompt share it.
        self._resident: list[TransformersNetwork] = []
        self.depth = len(self._widths[STREAM]) - 1
        self.tokens_per_device = running.tokens_per_batch(
            options, running.choose_device(options.devices)
        )
        self.arithmetic = running.FLOAT32 if self._dtype == torch.float32 else "bfloat16-default"
        weights = checkpoint.fingerprint(options.cache_dir)
        identity = checkpoint.transformers_identity(weights, seed_identity(checkpoint.seed))
        stated, scaled = _positions(model)
        identity += [scaled] if scaled > stated else []
        self.fingerprint = digest(*identity, *corrections, self.tokenizer.fingerprint)

    def _layer_width(self, readout: Readout) -> int:
        widths = self._widths["neurons" if readout.site == FIRING else readout.site]
        if readout.layer != "mean":
            return widths[readout.layer]
        if len(set(widths[1:])) > 1:
            raise JaxprobeError(
                f"The layers of {self.checkpoint.folder} differ in width, so they have no mean."
            )
        return widths[-1]

    def memory_needed(self) -> int:
        # Every layer's states, and one layer's attention and feed-forward activations.
        per_token = 4 * (sum(self._widths[STREAM]) + 16 * max(self._widths[STREAM]))
        loading = max(self._weight_bytes, self._stored_bytes())
        return loading + per_token * running.tokens_per_batch(self._options)

    def plan_note(self) -> str:
        return f"weights {format_size(self._weight_bytes)}, held whole"

    def check_site(self, site: Site) -> None:
        if site not in self._anatomy.sites:
            raise JaxprobeError(
                f"The site `{site}` cannot be read in this {self.architecture} model. That takes "
                "blocks that each add one attention and one feed-forward. Choose `residual`."
            )

    def check_layers(self, layers: Sequence[int]) -> None:
        super().check_layers(layers)
        if not self._anatomy.blocks:
            raise JaxprobeError(
                f"This {self.architecture} model has no plain stack of blocks, so its layers "
                "cannot be edited, or read through its head."
            )

    def resident_bytes(self) -> int:
        return self._weight_bytes if self._resident else 0

    def prepare(self, readouts: Sequence[Readout]) -> None:
        self._network()

    def release(self) -> None:
        super().release()
        self._resident.clear()

    def notices(self, languages: Sequence[str]) -> list[str]:
        notices = super().notices(languages)
        if self._unplaced:
            notices.append(
                f"runs without its tensors {some_of(self._unplaced)}, which transformers has no "
                "place for. That is right only if they belong to a task head."
            )
        return notices

    def forward(
        self,
        tokenised: Tokenised,
        reads: Sequence[Readout],
        edits: Edits | None = None,
        needed: Needed = None,
    ) -> Iterator[tuple[int, EncodedBatch]]:
        self._refuse_ids_up_to(tokenised.ids.max(initial=0))
        network, ids, types = self._network(), tokenised.sequences(), []
        if tokenised.type_ids is not None:
            types = tokenised._replace(ids=tokenised.type_ids).sequences()
        sites = list({read.site for read in reads} - {"residual", STREAM})
        variants = edits.variants if edits else [()]
        # Replayed blocks give nothing but their outputs.
        replays = len(variants) > 1 and network.anatomy.replays and not sites

        def run(texts: np.ndarray, stretches: Stretches) -> list[dict[Readout, np.ndarray]]:
            inputs = network.inputs([ids[t] for t in texts], [types[t] for t in texts if types])
            plain, outputs = network.states(inputs) if replays else ({}, [])
            vectors = []
            for variant in variants:
                states = plain
                if variant or not plain:
                    changes = _changes(edits, variant, texts) if edits else {}
                    below = outputs[: min(changes, default=0)]
                    states, _ = network.states(inputs, sites, changes, below)
                vectors.append(running.pooled(states, network.averaged, stretches, reads))
            self.real_tokens += inputs["input_ids"].numel()
            self.token_slots += inputs["input_ids"].numel()
            return vectors

        for items, results in running.by_length(network, tokenised, self._options, needed, run):
            yield from enumerate(EncodedBatch(items, vectors) for vectors in results)

    def head(self) -> Head:
        network = self._network(with_head=True)

        @torch.no_grad()
        @running.full_precision()
        def predict(states: np.ndarray, targets: np.ndarray) -> Predictions:
            parts, size = [], max(_MOST_LOGITS // self._vocabulary_size, 1)
            placing: Any = contextlib.nullcontext()  # as it is in the middle of a forward pass
            if network.device == running.CPU:
                placing = running.placed(network, running.choose_device(self._options.devices))
            with placing:
                for start in range(0, len(states), size):
                    logits = network.logits(torch.from_numpy(states[start : start + size]))
                    wanted = torch.from_numpy(targets[start : start + size]).to(logits.device)
                    right = logits.gather(1, wanted.long())
                    ranks = 1 + (logits[:, None] > right[..., None]).sum(-1)
                    parts.append((right - logits.logsumexp(1, True), ranks, logits.argmax(1)))
            return Predictions(*(torch.cat(own).cpu().numpy() for own in zip(*parts, strict=True)))

        return predict

    def _head_identity(self) -> object:
        return self._tried_head

    @functools.cached_property
    def _tried_head(self) -> str:
        """The model's class, once its head is seen to give the model's own logits."""
        if self.checkpoint.config.get("is_encoder_decoder"):
            raise no_head(self.checkpoint, "only its encoder is run")
        try:
            network = self._load(with_head=True)
            with torch.no_grad(), failing_as("its head cannot be run by itself"):
                inputs = network.inputs(self.tokenizer.token_ids([Sentence(_TRIAL_TEXT)]))
                ours = network.logits(network.states(inputs)[0][STREAM][-1][0])
                theirs = network.whole(**inputs).logits[0].float()
                tolerance = max(1e-4, 8 * torch.finfo(self._dtype).eps) * theirs.abs().max()
                if not (ours - theirs).abs().max() <= tolerance:
                    raise ValueError("it reads more than one token's state")
        except JaxprobeError as error:
            raise no_head(self.checkpoint, str(error).rstrip(".")) from error
        return type(network.whole).__name__

    def _network(self, with_head: bool = False) -> TransformersNetwork:
        with self._loading:
            if not self._resident or (with_head and not self._resident[0].has_head):
                self._resident.clear()
                self._resident.append(self._load(with_head))
            return self._resident[0]

    def _load(self, with_head: bool) -> TransformersNetwork:
        auto = (
            transformers.AutoModelForCausalLM if self.causal else transformers.AutoModelForMaskedLM
        )
        model, _ = load_model(self.checkpoint, self._dtype, auto if with_head else None)
        leading = self.tokenizer.facts.leading
        network = TransformersNetwork(model, self._trial_types, leading, with_head)
        network.anatomy = self._anatomy
        return network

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
    def _try_out(
        self, network: TransformersNetwork
    ) -> tuple[dict[Site, list[int]], bool, list[str]]:
        """Each site's widths, and whether the first token's state ignores the later tokens.

        Last come the layers that are not transformers' `hidden_states`, for the fingerprint.
        """
        [ids] = self.tokenizer.token_ids([Sentence(_TRIAL_TEXT)])
        inputs = network.inputs([ids, np.append(ids[0], ids[1:] // 2)])
        theirs = network.run(inputs).hidden_states
        if len(theirs) < 2 or any(states.shape[:-1] != (2, len(ids)) for states in theirs):
            raise ValueError("its layers do not each give one state per token.")
        network.anatomy = examine_model(network.model, functools.partial(network.run, inputs))
        sites, _ = network.states(inputs, list(network.anatomy.sites))
        widths = {
            site: [0 if states is None else states.shape[-1] for states in layers]
            for site, layers in sites.items()
        }
        first, other = top = sites["residual"][-1][:, 0]
        is_normed_later = not torch.equal(top, theirs[-1][:, 0])
        differs = {"layer 0": network.anatomy.is_shifted, "top": is_normed_later}
        return widths, torch.allclose(first, other, atol=1e-6), [*filter(differs.get, differs)]


def _changes(edits: Edits, variant: Variant, texts: np.ndarray) -> dict[int, Change]:
    """They are made on the host, by the code that makes them in Flax."""

    def change(layer: int, stream: torch.Tensor) -> torch.Tensor:
        states = stream.float().cpu().numpy()
        segments, positions = np.broadcast_arrays(texts[:, None], np.arange(states.shape[1]))
        groups = edits.groups(segments, positions)
        for edit in (edit for edit in variant if edit.layer == layer):
            if isinstance(edit, Edit):
                states = edited(states, groups, *edits.arrays(edit, segments))
            else:
                states = np.where(groups[..., None] >= 0, np.asarray(edit.apply(states)), states)
        return torch.from_numpy(states).to(stream)

    return {edit.layer: functools.partial(change, edit.layer) for edit in variant}


def _positions(model: Any) -> tuple[int, int]:
    """Those that its config states, or 0, and as many as its scaling of rotary positions gives."""
    config = model.config.get_text_config()
    stated = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [part for part in rope.values() if isinstance(part, dict)]
    return stated, scaled_length([rope, *by_layer_type], stated)


def _max_tokens(model: Any, tokenizer: Any) -> int:
    for name, table in model.named_modules():
        # RoBERTa's kin number their positions from just past the padding id.
        is_offset = isinstance(table, torch.nn.Embedding) and table.padding_idx is not None
        if is_offset and name.endswith("position_embeddings"):
            return table.num_embeddings - table.padding_idx - 1
    limits = (_positions(model)[1], tokenizer.model_max_length, _DEFAULT_MAX_TOKENS)
    return next(int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT)
