"""What a sentence-transformers model does around its transformer, as its modules.json lists it."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32, Int

from jaxprobe.encoders.base import Pooling
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.weight_files import MODEL_FILES, WeightFiles, read_json
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import digest

Vectors = Float32[jax.Array | np.ndarray, "*sentence width"]

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = "sentence_*config.json"
# Each of its modes: the older flag for it, and our poolings that it is made from.
_MODES: dict[str, tuple[str, tuple[Pooling, ...]]] = {
    "cls": ("cls_token", ("first",)),
    "max": ("max_tokens", ("max",)),
    "mean": ("mean_tokens", ("mean",)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", ("mean",)),
    "weightedmean": ("weightedmean_tokens", ("weighted", "mean")),
    "lasttoken": ("lasttoken", ("last",)),
}
_ACTIVATIONS: dict[str, Callable[[Vectors], Vectors]] = {
    "Identity": lambda vectors: vectors,
    "Tanh": jnp.tanh,
    "ReLU": lambda vectors: jnp.maximum(vectors, 0),
}
# Settings that are followed whatever their value, or that change no vector.
_FOLLOWED = {"max_seq_length", "do_lower_case", "unpad_inputs", "in_features", "out_features"}
_FOLLOWED |= {"bias", "activation_function"}
_USUAL_VALUES: dict[str, list[Any]] = {
    "transformer_task": ["feature-extraction"],
    "modality_config": [{"text": {"method": "forward", "method_output_name": "last_hidden_state"}}],
    "module_input_name": ["sentence_embedding"],
    "module_output_name": ["sentence_embedding"],
}


class _Dense(NamedTuple):
    kernel: Float32[np.ndarray, "inputs outputs"]
    bias: Float32[np.ndarray, "outputs"]
    activation: str


class SentenceModules:
    """A transformer, a pooling, and then any dense layers and normalisings. All else is refused."""

    def __init__(self, checkpoint: Checkpoint, token_width: int) -> None:
        self._checkpoint = checkpoint
        self._folder = folder = checkpoint.named_folder
        checkpoint.fetch([_MODULES, _SETTINGS, _TRANSFORMER_SETTINGS])
        if not (folder / _MODULES).exists():
            raise JaxprobeError(
                f"The pooling `model` is only for a sentence-transformers model, and {folder} "
                f"has no {_MODULES}. Choose another."
            )
        try:
            self._read(token_width)
        except (KeyError, TypeError, ValueError) as error:
            raise JaxprobeError(
                f"Cannot read the sentence-transformers modules in {folder}: {first_line(error)}"
            ) from error
        self.poolings = list(dict.fromkeys(way for mode in self._modes for way in _MODES[mode][1]))
        settings = [self.max_tokens, self.lowers_case, self.prompt, self.pools_prompt, self._modes]
        steps = (part for step in self._steps for part in step or ["normalise"])
        self.fingerprint = digest(settings, self.width, *steps)

    def __call__(
        self,
        pooled: Mapping[Pooling, Vectors],
        counts: Int[jax.Array | np.ndarray, "*sentence"],
        skipped: int,
    ) -> Vectors:
        """From each of `poolings` over `counts` tokens, which follow `skipped` of the prompt."""
        count = counts[..., None].astype(np.float32)
        parts = []
        for mode in self._modes:
            part = pooled[_MODES[mode][1][0]]
            if mode == "mean_sqrt_len_tokens":
                part = part * jnp.sqrt(count)
            elif mode == "weightedmean":  # its weights count the skipped tokens too
                middle = (count + 1) / 2
                part = (middle * part + skipped * pooled["mean"]) / (middle + skipped)
            parts.append(part)
        vectors: Any = jnp.concatenate(parts, axis=-1)
        for step in self._steps:
            if step:
                vectors = _ACTIVATIONS[step.activation](
                    jnp.matmul(vectors, step.kernel, precision="highest") + step.bias
                )
            else:
                vectors = vectors / jnp.maximum(
                    jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12
                )
        return vectors[..., : self.width]

    def _read(self, token_width: int) -> None:
        modules = json.loads((self._folder / _MODULES).read_bytes())
        kinds = [_kind_of(module["type"]) for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
            raise self._refusal(f"the modules {', '.join(kinds)}")
        paths = [module["path"] for module in modules[1:]]
        self._checkpoint.fetch([f"{path}/config.json" for path in paths])

        transformer = self._settings(min(self._folder.glob(_TRANSFORMER_SETTINGS), default=None))
        self._check(transformer | {"module_output_name": None})
        self.max_tokens: int | None = transformer.get("max_seq_length")
        self.lowers_case = bool(transformer.get("do_lower_case"))
        general = self._settings(self._folder / _SETTINGS)
        default = general.get("default_prompt_name")
        self.prompt: str = general["prompts"][default] if default else ""

        pooling = read_json(self._folder / paths[0] / "config.json")
        flagged = [
            mode for mode, (flag, _) in _MODES.items() if pooling.get(f"pooling_mode_{flag}")
        ]
        modes = pooling.get("pooling_mode") or flagged or "mean"
        self._modes = [modes] if isinstance(modes, str) else list(modes)
        if strange := set(self._modes) - set(_MODES):
            raise self._refusal(f"the pooling {strange.pop()!r}")
        self.pools_prompt = bool(pooling.get("include_prompt", True))

        self.width = token_width * len(self._modes)
        # None stands for normalising.
        self._steps: list[_Dense | None] = []
        for kind, path in zip(kinds[2:], paths[1:], strict=True):
            self._check(settings := self._settings(self._folder / path / "config.json"))
            self._steps.append(self._dense(path, settings) if kind == "Dense" else None)
        self.width = min(self.width, general.get("truncate_dim") or self.width)

    def _dense(self, path: str, settings: dict[str, Any]) -> _Dense:
        named = settings.get("activation_function", "torch.nn.Tanh")
        activation = named.rpartition(".")[2]
        if not named.startswith("torch.") or activation not in _ACTIVATIONS:
            raise self._refusal(f"the activation {named}")
        inputs, self.width = self.width, settings["out_features"]
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (self.width, inputs)}
        shapes |= {"linear.bias": (self.width,)} if settings.get("bias", True) else {}
        bias = np.zeros(self.width, np.float32)
        if (seed := self._checkpoint.seed) is not None:
            draws = np.random.default_rng([seed, len(self._steps)]).normal(
                size=(inputs, self.width)
            )
            return _Dense((draws / inputs**0.5).astype(np.float32), bias, activation)
        self._checkpoint.fetch([f"{path}/{name}" for name in MODEL_FILES])
        files = WeightFiles(self._folder / path, MODEL_FILES)
        if files.shapes != shapes:
            raise ValueError(f"{path} holds {files.shapes}, but its settings imply {shapes}.")
        bias += files.read("linear.bias").astype(np.float32) if "linear.bias" in shapes else 0
        return _Dense(files.read("linear.weight").astype(np.float32).T, bias, activation)

    @staticmethod
    def _settings(path: Path | None) -> dict[str, Any]:
        return read_json(path) if path and path.exists() else {}

    def _check(self, settings: dict[str, Any]) -> None:
        for key, value in settings.items():
            if value and key not in _FOLLOWED and value not in _USUAL_VALUES.get(key, []):
                raise self._refusal(f"the setting {key} = {value!r}")

    def _refusal(self, what: str) -> JaxprobeError:
        return JaxprobeError(
            f"{self._folder}: the pooling `model` cannot follow {what}. Choose another pooling, "
            "or hand jaxprobe the model's own `encode` as a function."
        )


def _kind_of(class_path: str) -> str:
    """A repository's own class keeps its whole name, so that it is not taken for the library's."""
    is_standard = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_standard else class_path
