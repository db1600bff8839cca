"""Length-sorted encoding, in transformers, ONNX Runtime and OpenVINO."""

import abc
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from jaxtyping import Float32, Int

from jaxprobe.data.sentence import Sentence

Pooled = Float32[np.ndarray, "layer item width"]
Ids = Int[np.ndarray, "sentence token"]

_NOT_INSTALLED = 'it is not installed. In the checkout, run: pip install ".[benchmark]"'
_TORCH_PRECISIONS = {"auto": "highest", "highest": "highest", "high": "high", "default": "medium"}


class Model(NamedTuple):
    folder: Path
    dtype: str
    # As the config key `matmul_precision`.
    precision: str
    max_tokens: int
    # PyTorch's name for it.
    device: str


class _PoolingEveryLayer(torch.nn.Module):
    def __init__(self, model: Model, **options: Any) -> None:
        super().__init__()
        transformers.logging.set_verbosity_error()  # it lists the unused task head
        transformers.logging.disable_progress_bar()
        self.network = transformers.AutoModel.from_pretrained(
            model.folder, dtype=getattr(torch, model.dtype), trust_remote_code=False, **options
        )
        self.network.pooler = None  # BERT's is a task head, and the others have none
        self.network.config.use_cache = False  # a decoder would keep its keys and values
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.pool(ids, mask, (mask / mask.sum(1, keepdim=True))[:, None])[:, :, 0]

    def pool(self, ids: torch.Tensor, mask: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """`shares` is each token's weight, by sentence and item. The top has any final norm."""
        output = self.network(ids, attention_mask=mask, output_hidden_states=True)
        layers = (*output.hidden_states[:-1], output.last_hidden_state)
        return torch.stack([shares @ states.float() for states in layers])


class SortedEncoder(abc.ABC):
    name: str

    def __init__(self, model: Model, scratch: Path | None = None) -> None:
        self._model = model
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            model.folder, trust_remote_code=False
        )
        self._tokenise = functools.partial(tokenizer, truncation=True, max_length=model.max_tokens)
        self._padding_id = tokenizer.pad_token_id or 0  # a decoder's tokenizer may have none

    @staticmethod
    def obstacle(model: Model) -> str | None:
        """Why it cannot be timed, if it cannot."""
        return None

    @abc.abstractmethod
    def _run(self, ids: Ids, mask: Ids, threads: int) -> Pooled: ...

    def encode(self, texts: Sequence[str], batch_size: int, threads: int) -> Pooled:
        """Mean-pools every layer, over batches of sentences sorted by their token counts."""
        batches = list(self._batches(self._tokenise(list(texts)).input_ids, batch_size))
        pooled = [self._run(ids, mask, threads) for _, ids, mask in batches]
        order = np.concatenate([indices for indices, _, _ in batches])
        return np.concatenate(pooled, axis=1)[:, np.argsort(order)]

    def _batches(
        self, sequences: Sequence[list[int]], size: int
    ) -> Iterator[tuple[Int[np.ndarray, "sentence"], Ids, Ids]]:
        """Padded on the right, whatever the tokenizer prefers, so that positions start at 0."""
        lengths = np.array([len(sequence) for sequence in sequences])
        order = np.argsort(lengths, kind="stable")
        for indices in np.split(order, range(size, len(order), size)):
            is_real = np.arange(lengths[indices].max()) < lengths[indices, None]
            ids = np.full(is_real.shape, self._padding_id, np.int64)
            ids[is_real] = np.concatenate([sequences[index] for index in indices])
            yield indices, ids, is_real.astype(np.int64)

    def _example(self) -> tuple[torch.Tensor, torch.Tensor]:
        """To trace with. It has padding, or the trace would leave the mask out."""
        _, ids, mask = next(self._batches(self._tokenise(["a a", "a a a a a"]).input_ids, 2))
        return torch.from_numpy(ids), torch.from_numpy(mask)


class Transformers(SortedEncoder):
    name = "transformers"

    def __init__(self, model: Model, scratch: Path | None = None) -> None:
        super().__init__(model)
        self._network = _PoolingEveryLayer(model).to(model.device)

    def encode_words(self, words: Sequence[Sentence], batch_size: int, threads: int) -> Pooled:
        """The mean of each word's pieces in every layer. Each sentence is run once."""
        words_of: dict[str, list[int]] = {}
        for number, word in enumerate(words):
            words_of.setdefault(word.text, []).append(number)
        members, spans = list(words_of.values()), np.array([word.span for word in words])
        tokens = self._tokenise(list(words_of), return_offsets_mapping=True)
        config = self._network.network.config
        pooled = np.empty((config.num_hidden_layers + 1, len(words), config.hidden_size), "float32")
        for indices, ids, mask in self._batches(tokens.input_ids, batch_size):
            counts = np.array([len(members[index]) for index in indices])
            shares = np.zeros((len(ids), counts.max(), ids.shape[1]), np.float32)
            for row, index in enumerate(indices):
                starts, ends = np.array(tokens.offset_mapping[index]).T
                own = spans[members[index]]
                overlaps = (starts < own[:, 1:]) & (ends > own[:, :1])
                shares[row, : len(own), : len(starts)] = overlaps / overlaps.sum(1, keepdims=True)
            vectors = self._call(self._network.pool, threads, ids, mask, shares)
            numbers = np.concatenate([members[index] for index in indices])
            pooled[:, numbers] = vectors[:, np.arange(counts.max()) < counts[:, None]]
        return pooled

    def _run(self, ids: Ids, mask: Ids, threads: int) -> Pooled:
        return self._call(self._network, threads, ids, mask)

    @torch.inference_mode()
    def _call(self, function: Any, threads: int, *inputs: np.ndarray) -> np.ndarray:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(_TORCH_PRECISIONS[self._model.precision])
        try:
            tensors = (torch.from_numpy(array).to(self._model.device) for array in inputs)
            return function(*tensors).cpu().numpy()
        finally:
            torch.set_float32_matmul_precision("highest")


class OnnxRuntime(SortedEncoder):
    """The same network, exported with its pooling, under all of the runtime's optimisations."""

    name = "ONNX Runtime"

    def __init__(self, model: Model, scratch: Path) -> None:
        super().__init__(model)
        self._path = str(scratch / "model.onnx")
        self._sessions: dict[int, Any] = {}
        network = _PoolingEveryLayer(model._replace(device="cpu"), attn_implementation="eager")
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                network,
                self._example(),
                self._path,
                input_names=["ids", "mask"],
                dynamic_axes={name: {0: "sentence", 1: "token"} for name in ("ids", "mask")},
                dynamo=False,
            )

    @staticmethod
    def obstacle(model: Model) -> str | None:
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            return _NOT_INSTALLED
        import onnxruntime

        if _provider(model) not in onnxruntime.get_available_providers():
            return "this build of it cannot use a GPU."
        return None if model.dtype == "float32" else "it is timed in float32 only."

    def _run(self, ids: Ids, mask: Ids, threads: int) -> Pooled:
        if threads not in self._sessions:
            import onnxruntime

            onnxruntime.disable_telemetry_events()
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            provider = _provider(self._model)
            settings = {"use_tf32": 0} if self._model.device == "cuda" else {}
            self._sessions[threads] = onnxruntime.InferenceSession(
                self._path, options, [(provider, settings)]
            )
        return self._sessions[threads].run(None, {"ids": ids, "mask": mask})[0]


def _provider(model: Model) -> str:
    return f"{model.device.upper()}ExecutionProvider"


class OpenVino(SortedEncoder):
    """The same network, converted with its pooling and its fused attention."""

    name = "OpenVINO"

    def __init__(self, model: Model, scratch: Path | None = None) -> None:
        super().__init__(model)
        self._compiled: dict[int, Any] = {}
        # It lowers the precision itself, where that is safe.
        network = _PoolingEveryLayer(model._replace(dtype="float32"))
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            self._graph = import_openvino().convert_model(network, example_input=self._example())

    @staticmethod
    def obstacle(model: Model) -> str | None:
        if not importlib.util.find_spec("openvino"):
            return _NOT_INSTALLED
        if model.device != "cpu":
            return "it is timed on CPUs only."
        abilities = import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if model.dtype == "bfloat16" and "BF16" not in abilities:
            return "this processor has no bfloat16 arithmetic."
        return None

    def _run(self, ids: Ids, mask: Ids, threads: int) -> Pooled:
        if threads not in self._compiled:
            settings = {
                # Left to itself, it takes bfloat16 wherever the processor has it.
                "INFERENCE_PRECISION_HINT": "f32" if self._model.dtype == "float32" else "bf16",
                "INFERENCE_NUM_THREADS": threads,
            }
            core = import_openvino().Core()
            self._compiled[threads] = core.compile_model(self._graph, "CPU", settings)
        return self._compiled[threads]([ids, mask])[0]


def import_openvino() -> Any:
    """Importing it reports to its makers, unless its telemetry package cannot be imported."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


# By their names in `--peers`.
ENCODERS: dict[str, Any] = {
    "transformers": Transformers,
    "openvino": OpenVino,
    "onnxruntime": OnnxRuntime,
}
