"""Minimal pairs in transformers, on length-sorted batches, with edits made by hooks.

Its head runs only where a piece is scored, and a masked word's two forms share one pass.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.edits import Edit

Span = tuple[int, int]


class _Input(NamedTuple):
    ids: list[int]
    edited: list[int]
    # Where the head is applied, and the pieces to score there.
    places: list[int]
    targets: list[list[int]]
    # The sentence that each column of the targets counts for.
    owners: list[int]


class Hooked:
    def __init__(self, folder: Path, causal: bool, dtype: str, device: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
        model: Any = auto.from_pretrained(folder, dtype=getattr(torch, dtype))
        model.config.use_cache = False
        self._model, self._causal, self._device = model.to(device).eval(), causal, device
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self._blocks = next(
            own
            for own in model.modules()
            if isinstance(own, torch.nn.ModuleList) and len(own) == model.config.num_hidden_layers
        )

    @torch.inference_mode()
    def margins(
        self,
        sentences: Sequence[Sentence],
        words: Sequence[Span | None],
        edits: Sequence[Edit | None],
        batch_size: int,
        threads: int,
    ) -> np.ndarray:
        """By edit and pair. A sentence with a span is scored by that word, masked."""
        torch.set_num_threads(threads)
        inputs = sorted(self._inputs(sentences, words), key=lambda own: len(own.ids))
        scores = np.zeros((len(edits), len(sentences)))
        for start in range(0, len(inputs), batch_size):
            batch = inputs[start : start + batch_size]
            ids, mask, edited = np.zeros((3, len(batch), len(batch[-1].ids)), np.int64)
            for row, own in enumerate(batch):
                ids[row, : len(own.ids)], mask[row, : len(own.ids)] = own.ids, 1
                edited[row, own.edited] = 1
            rows = np.repeat(np.arange(len(batch)), [len(own.places) for own in batch])
            places = np.concatenate([own.places for own in batch])
            targets = np.concatenate([own.targets for own in batch])
            tensors = [torch.from_numpy(a).to(self._device) for a in (ids, mask, edited, targets)]

            def narrow(_: Any, __: Any, output: Any, at: Any = (rows, places)) -> None:
                output.last_hidden_state = output.last_hidden_state[at][None]

            for edit, totals in zip(edits, scores, strict=True):
                with (
                    self._model.base_model.register_forward_hook(narrow),
                    self._editing(edit, tensors[2]),
                ):
                    logits = self._model(tensors[0], attention_mask=tensors[1]).logits[0].float()
                found = logits.log_softmax(-1).gather(1, tensors[3]).cpu().numpy()
                np.add.at(totals, np.array([own.owners for own in batch])[rows], found)
        return scores[:, ::2] - scores[:, 1::2]

    def _inputs(
        self, sentences: Sequence[Sentence], words: Sequence[Span | None]
    ) -> Iterator[_Input]:
        texts, causal = [sentence.text for sentence in sentences], self._causal
        tokens = self._tokenizer(texts, add_special_tokens=not causal, return_offsets_mapping=True)
        start, mask = [self._tokenizer.bos_token_id] * causal, self._tokenizer.mask_token_id

        def pieces(number: int, span: Span) -> list[int]:
            offsets = enumerate(tokens.offset_mapping[number], len(start))
            return [at for at, (first, end) in offsets if first < span[1] and end > span[0]]

        for number, (sentence, word) in enumerate(zip(sentences, words, strict=True)):
            ids, edited = start + tokens.input_ids[number], pieces(number, word) if word else []
            if causal:
                places = list(range(len(ids) - 1))
                yield _Input(ids, edited, places, [[piece] for piece in ids[1:]], [number])
            elif not sentence.span:
                for at in range(1, len(ids) - 1):
                    yield _Input(
                        [*ids[:at], mask, *ids[at + 1 :]], edited, [at], [[ids[at]]], [number]
                    )
            elif number % 2 == 0:
                (at,) = pieces(number, sentence.span)
                forms = [ids[at], tokens.input_ids[number + 1][at]]
                yield _Input(
                    [*ids[:at], mask, *ids[at + 1 :]], edited, [at], [forms], [number, number + 1]
                )

    def _editing(self, edit: Edit | None, edited: torch.Tensor) -> Any:
        if edit is None:
            return contextlib.nullcontext()
        reads, writes = (torch.tensor(a).to(self._device, self._model.dtype) for a in edit[1:3])

        def changed(states: torch.Tensor) -> torch.Tensor:
            means = (states * edited[..., None]).sum(1) / edited.sum(1, keepdim=True)
            return states + edited[..., None] * (means @ reads @ writes)[:, None]

        def after(_: Any, __: Any, output: Any) -> Any:
            return (
                (changed(output[0]), *output[1:]) if isinstance(output, tuple) else changed(output)
            )

        if edit.layer:
            return self._blocks[edit.layer - 1].register_forward_hook(after)
        return self._blocks[0].register_forward_pre_hook(lambda _, a: (changed(a[0]), *a[1:]))
