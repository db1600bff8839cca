"""A LoRA adapter as peft saves it, merged into its base model's tensors as they are read."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxprobe.encoders.checkpoints.weight_files import WeightFiles, modern_name, read_json, some_of
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# Any other setting that is turned on is a variant whose merge could differ, and is refused.
_KNOWN_SETTINGS = re.compile(
    r"peft_(type|version)|auto_mapping|base_model_name_or_path|revision|task_type|inference_mode"
    r"|r|lora_(alpha|dropout)|use_(rslora|dora)|(rank|alpha|layers)_pattern|layers_to_transform"
    r"|(target|exclude)_modules|modules_to_save|bias|fan_in_fan_out|init_lora_weights|eva_config"
    r"|megatron_core|qalora_group_size|merge_weights|ensure_weight_tying"
)
# The others, such as PiSSA, change the base model too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_WRAPPERS = re.compile(r"^base_model\.model\.|\b(base_layer|modules_to_save)\.")
_FACTOR = re.compile(r"(.*)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.weight)?")
# transformers nests the parts of a model that also sees otherwise than its files do.
_NESTING = re.compile(r"\b(language_|vision_)?model\.")
_LANGUAGE_HEAD = re.compile(
    r"(\w+\.)?(cls|lm_head|pred_layer|vocab_\w+|head|decoder\.(weight|bias|lora_\w+))\b.*"
)
TASK_HEAD = re.compile(
    r"(\w+\.)?(pooler|cls|lm_head|pred_layer|(pre_)?classifier|score|qa_outputs|sequence_summary"
    r"|vocab_\w+)\..*"
)
# These keep a linear layer as (inputs, outputs). peft's own flag for that is not reliable.
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = settings = read_json(folder / ADAPTER_CONFIG)
        unsupported = [k for k, v in settings.items() if v and not _KNOWN_SETTINGS.fullmatch(k)]
        if settings.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            unsupported = ["init_lora_weights"]
        if settings.get("peft_type") != "LORA":
            unsupported = ["peft_type"]
        if unsupported:
            raise JaxprobeError(
                f"{folder / ADAPTER_CONFIG}: cannot merge an adapter whose {unsupported[0]} is "
                f"{settings.get(unsupported[0])!r}. Save it with peft's merge_and_unload instead."
            )
        self.files = WeightFiles(folder, ADAPTER_FILES)

    def scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        matches = (a for key, a in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matches, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)


class MergedWeights:
    """Stands in for the base model's `WeightFiles`. `changed` names the tensors that differ."""

    def __init__(self, base: WeightFiles, adapter: Adapter, model_type: object) -> None:
        self.shapes = base.shapes
        self._base, self._adapter = base, adapter
        self._is_transposed = model_type in _TRANSPOSED_MODELS
        # By the base's tensor: the adapter's tensors for it, each under its role.
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        self._scales: dict[str, float] = {}
        self.adapts_head = False
        self._place_tensors()
        self.changed = tuple(self._parts)
        misfits = [name for name in self.changed if not self._fits(name)]
        if misfits:
            raise self._misfit(f"the shapes differ for {some_of(misfits)}")
        if not self.changed:
            raise self._misfit("it changes none of the encoder's tensors")

    def read(self, name: str) -> np.ndarray:
        parts = {
            role: self._adapter.files.read(stored).astype(np.float32)
            for role, stored in self._parts.get(name, {}).items()
        }
        tensor = parts.pop("whole") if "whole" in parts else self._base.read(name)
        if not parts:
            return tensor
        is_embedding = "embedding_A" in parts
        down, up = (parts[f"embedding_{role}" if is_embedding else role] for role in "AB")
        is_transposed = is_embedding or self._is_transposed
        merged = (tensor.T if is_transposed else tensor).astype(np.float32)
        merged += self._scales[name] * (up @ down)
        if "magnitude_vector" in parts:  # DoRA learns the length of each output's weights
            merged *= (parts["magnitude_vector"] / np.linalg.norm(merged, axis=1))[:, None]
        return merged.T if is_transposed else merged

    def mapped(self, name: str) -> np.ndarray | None:
        return None if name in self.changed else self._base.mapped(name)

    def fingerprint(self, cache_dir: Path | None = None) -> str:
        base, adapter = (
            files.fingerprint(cache_dir) for files in (self._base, self._adapter.files)
        )
        return digest(base, adapter, self._scales)

    def _place_tensors(self) -> None:
        # Either side may have the prefix, such as "bert.", that a task head brings.
        exact = {modern_name(name): name for name in self.shapes}
        by_name = {name.partition(".")[2]: stored for name, stored in exact.items()} | exact
        unnested = defaultdict(list)
        for name, stored in exact.items():
            unnested[_NESTING.sub("", name)].append(stored)
        strangers = []
        for stored, shape in self._adapter.files.shapes.items():
            name = _WRAPPERS.sub("", stored)
            self.adapts_head |= bool(_LANGUAGE_HEAD.fullmatch(name)) or ".lora_embedding_" in name
            if TASK_HEAD.fullmatch(name) or ".original_module." in name:
                continue
            factor = _FACTOR.fullmatch(name)
            name, role = (f"{factor[1]}.weight", factor[2]) if factor else (name, "whole")
            target = by_name.get(name) or exact.get(name.partition(".")[2])
            if not target and len(alike := unnested[_NESTING.sub("", name)]) == 1:
                target = alike[0]
            if not target:
                strangers.append(name)
                continue
            self._parts[target][role] = stored
            if factor and role.endswith("A"):
                self._scales[target] = self._adapter.scale(factor[1], rank=shape[0])
        if strangers:
            raise self._misfit(f"the base lacks {some_of(strangers)}")

    def _fits(self, name: str) -> bool:
        shapes = {
            role: self._adapter.files.shapes[part] for role, part in self._parts[name].items()
        }
        if shapes.pop("whole", self.shapes[name]) != self.shapes[name]:
            return False
        return not shapes or self._factors_fit(shapes, self.shapes[name])

    def _factors_fit(self, shapes: Mapping[str, tuple[int, ...]], shape: tuple[int, ...]) -> bool:
        kind = "embedding_" if "embedding_A" in shapes else ""
        if len(shape) != 2 or f"{kind}A" not in shapes:
            return False
        outputs, inputs = shape[::-1] if kind or self._is_transposed else shape
        rank = shapes[f"{kind}A"][0]
        expected = {f"{kind}A": (rank, inputs), f"{kind}B": (outputs, rank)}
        return shapes in (expected, expected | {"magnitude_vector": (outputs,)})

    def _misfit(self, cause: str) -> JaxprobeError:
        return JaxprobeError(
            f"The adapter in {self._adapter.folder} does not fit its base: {cause}."
        )
