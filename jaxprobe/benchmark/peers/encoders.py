"""Length-sorted encoding, in transformers and in ONNX Runtime."""

import abc
import importlib.util
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from jaxtyping import Float32, Int

Pooled = Float32[np.ndarray, "layer sentence width"]
Ids = Int[np.ndarray, "sentence token"]


class Model(NamedTuple):
    folder: Path
    dtype: str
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
        self.network.pooler = None  # BERT's is a task head, and DistilBERT has none

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        layers = self.network(ids, attention_mask=mask, output_hidden_states=True).hidden_states
        shares = (mask / mask.sum(1, keepdim=True))[:, None]
        return torch.stack([(shares @ states.float())[:, 0] for states in layers])


class SortedEncoder(abc.ABC):
    name: str

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            model.folder, trust_remote_code=False
        )

    @abc.abstractmethod
    def _run(self, ids: Ids, mask: Ids, threads: int) -> Pooled: ...

    def encode(self, texts: Sequence[str], batch_size: int, threads: int) -> Pooled:
        """Mean-pools every layer, over batches of sentences sorted by their token counts."""
        most = self._model.max_tokens
        ids = self._tokenizer(list(texts), truncation=True, max_length=most).input_ids
        order = np.argsort([len(one) for one in ids], kind="stable")
        pooled = []
        for start in range(0, len(order), batch_size):
            rows = [ids[index] for index in order[start : start + batch_size]]
            batch = self._tokenizer.pad({"input_ids": rows}, return_tensors="np")
            pooled.append(self._run(batch.input_ids, batch.attention_mask, threads))
        return np.concatenate(pooled, axis=1)[:, np.argsort(order)]


class Transformers(SortedEncoder):
    name = "transformers"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        torch.set_float32_matmul_precision("highest")
        self._network = _PoolingEveryLayer(model).to(model.device)

    @torch.inference_mode()
    def _run(self, ids: Ids, mask: Ids, threads: int) -> Pooled:
        torch.set_num_threads(threads)
        inputs = (torch.from_numpy(one).to(self._model.device) for one in (ids, mask))
        return self._network(*inputs).cpu().numpy()


class OnnxRuntime(SortedEncoder):
    """The same network, exported with its pooling, under all of the runtime's optimisations."""

    name = "ONNX Runtime"

    def __init__(self, model: Model, scratch: Path) -> None:
        super().__init__(model)
        self._path = str(scratch / "model.onnx")
        self._sessions: dict[int, Any] = {}
        network = _PoolingEveryLayer(model._replace(device="cpu"), attn_implementation="eager")
        example = self._tokenizer(["a", "a a a"], padding=True, return_tensors="pt")
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                network.eval(),
                (example.input_ids, example.attention_mask),
                self._path,
                input_names=["ids", "mask"],
                dynamic_axes={name: {0: "sentence", 1: "token"} for name in ("ids", "mask")},
                dynamo=False,
            )

    @staticmethod
    def obstacle(model: Model) -> str | None:
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            return 'it is not installed. In the checkout, run: pip install ".[benchmark]"'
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
