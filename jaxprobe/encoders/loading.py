"""From a name in `--encoders` to an encoder."""

from pathlib import Path

from jaxprobe.encoders.base import Encoder, EncoderOptions
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.hub import open_checkpoint
from jaxprobe.encoders.flax.encoder import FlaxEncoder
from jaxprobe.encoders.flax.model import FlaxModel
from jaxprobe.encoders.given.stored_vectors import StoredVectors
from jaxprobe.encoders.names import EncoderName
from jaxprobe.encoders.tokens.tokenizer_files import read_in_helper
from jaxprobe.encoders.torch.packages import require
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.background import Worker
from jaxprobe.system.files import chosen_cache_folder


def open_laser(path: Path | None, options: EncoderOptions, seed: int | None = None) -> Encoder:
    """LASER 1 or LASER2 from a checkpoint or its folder. Without a path, downloads LASER 1."""
    require("torch", "LASER")
    require("sacremoses", "LASER")
    from jaxprobe.encoders.torch.laser import LaserEncoder
    from jaxprobe.encoders.torch.laser_files import download_laser, find_laser

    files = find_laser(path) if path else download_laser(_downloads(options) / "laser")
    return LaserEncoder(files, options, seed)


def open_elmo(path: Path | None, options: EncoderOptions, seed: int | None = None) -> Encoder:
    """ELMoForManyLangs. Without a path, `screen` downloads the languages that it meets."""
    require("torch", "ELMo")
    from jaxprobe.encoders.torch.elmo import ElmoEncoder
    from jaxprobe.encoders.torch.elmo_files import elmo_source

    return ElmoEncoder(elmo_source(path, _downloads(options) / "elmo"), options, seed)


def open_transformers(checkpoint: Checkpoint, options: EncoderOptions) -> Encoder:
    kind = checkpoint.config.get("model_type")
    require(
        "torch",
        f"jaxprobe has no Flax port of the architecture {kind!r} with these settings, so it",
    )
    from jaxprobe.encoders.torch.hugging_face import TransformersEncoder

    return TransformersEncoder(checkpoint, options)


def _open_model(checkpoint: Checkpoint, options: EncoderOptions) -> Encoder:
    model = FlaxModel(checkpoint, options)
    with Worker() as beside:
        beside.submit(read_in_helper, checkpoint.tokenizer_folder, options.cache_dir)
        summary = model.summary
    if summary is None:
        return open_transformers(checkpoint, options)
    return FlaxEncoder(model, summary, options)


def _downloads(options: EncoderOptions) -> Path:
    return chosen_cache_folder(options.cache_dir) / "downloads"


def open_encoder(name: EncoderName, options: EncoderOptions) -> Encoder:
    """A Hugging Face model runs in Flax if it has a port, and otherwise in PyTorch."""
    if name.kind == "model":
        return _open_model(open_checkpoint(name), options)
    if name.kind == "python":
        raise JaxprobeError("Hand a function to jaxprobe.run itself, as docs/models.md shows.")
    path = Path(name.location).expanduser()
    if name.kind == "vectors":
        return StoredVectors(path, name.sentences)
    open_bridged = open_laser if name.kind == "laser" else open_elmo
    return open_bridged(path if name.location else None, options, name.seed)
