"""A Hugging Face model: its config, its tokenizer's folder, and where its weights come from."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprobe.encoders.checkpoints.lora import Adapter, MergedWeights
from jaxprobe.encoders.checkpoints.weight_files import (
    MODEL_FILES,
    WeightFiles,
    find_weights,
    read_json,
)
from jaxprobe.system.hashing import digest

# These say where a model came from or how to run it. Some can name code to fetch.
_IGNORED_SETTINGS = re.compile(
    r"_?name_or_path|_commit_hash|.*_implementation.*|auto_map|architectures|transformers_.*"
    r"|configuration_files|(torch_)?dtype|use_cache"
)


class Checkpoint:
    """Tensors are read on demand, without PyTorch, and with any adapter merged in."""

    def __init__(
        self,
        folder: Path,
        *,
        tokenizer_folder: Path | None = None,
        adapter: Adapter | None = None,
        seed: int | None = None,
        fetch: Callable[[Sequence[str]], object] = lambda patterns: None,
    ) -> None:
        self.folder = folder
        self.tokenizer_folder = tokenizer_folder or folder
        self.adapter = adapter
        # With a seed, weights are to be drawn afresh, and the folder need hold none.
        self.seed = seed
        self.config = read_json(folder / "config.json")
        self.named_folder = named = adapter.folder if adapter else folder
        # Downloads more files into `named_folder`, if that is from the hub.
        self.fetch = fetch
        self.revision = named.name if named.parent.name == "snapshots" else None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._weights.shapes

    @property
    def adapted(self) -> tuple[str, ...]:
        """The tensors that differ from those in the folder's files."""
        if self.adapter and isinstance(self._weights, MergedWeights):
            return self._weights.changed
        return ()

    @property
    def adapts_head(self) -> bool:
        """Whether the adapter changes the language-model head, or embeddings that it may share."""
        return bool(
            self.adapter and isinstance(self._weights, MergedWeights) and self._weights.adapts_head
        )

    def read(self, name: str) -> np.ndarray:
        return self._weights.read(name)

    def mapped(self, name: str) -> np.ndarray | None:
        """The tensor as a view of its file, if it lies there as it is used."""
        return self._weights.mapped(name)

    @property
    def settings(self) -> dict[str, Any]:
        """The entries of config.json that decide what the model computes."""
        return _without_ignored(self.config)

    def fingerprint(self, cache_dir: Path | None = None) -> str:
        """Of the weights alone."""
        if self.seed is not None:
            return digest("random", self.seed)
        return self._weights.fingerprint(cache_dir)

    def transformers_identity(self, weights: str, draw: object) -> list[Any]:
        """What decides the states that transformers computes, be that in PyTorch or in a port."""
        return ["transformers", weights, draw, self.settings]

    def files(self) -> list[Path]:
        """Those that its settings and weights may come from."""
        found = {*self.folder.iterdir(), *self.named_folder.iterdir()}
        found |= {*find_weights(self.folder, MODEL_FILES)}  # shards may lie in a subfolder
        return sorted(path for path in found if path.is_file())

    @functools.cached_property
    def _weights(self) -> WeightFiles | MergedWeights:
        files = WeightFiles(self.folder, MODEL_FILES)
        if self.adapter is None:
            return files
        return MergedWeights(files, self.adapter, self.config.get("model_type"))


def _without_ignored(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_ignored(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not _IGNORED_SETTINGS.fullmatch(key)
    }
