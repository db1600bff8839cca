"""Makes the archives beside it: `python -m tests.released.make COMMIT`.

The commit's own code writes run folders and a cache, and reads them back (see `in_release.py`).
An archive stands for what users have on disk, so never make it again: add one for each release.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

from tests import tiny_models
from tests.released.archives import HERE, pack, unpack
from tests.runs import toy_world
from tests.support import ROOT, sample_texts
from tests.tasks.building.treebanks import toy_treebank, write_treebank

_SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_models(folder):
    for name in ("bert", "digits", "yarn", "mamba"):
        (folder / name).mkdir(parents=True)
    tiny_models.save_bert(folder / "bert", **_SMALL)
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    yarn["original_max_position_embeddings"] = 64
    tiny_models.save_family(folder / "yarn", **_SMALL, rope_parameters=yarn)
    tiny_models.save_family(folder / "mamba", "mamba", transformers.AutoModel, **_SMALL)
    # As in SmolLM2, the file splits digits apart, and the class that it names does not.
    tiny_models.save_family(digits := folder / "digits", **_SMALL)
    tiny_models.edit_json(digits / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    file = json.loads((digits / "tokenizer.json").read_text("utf-8"))
    file["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [{"type": "Digits", "individual_digits": True}, file["pre_tokenizer"]],
    }
    # Two spaces are one piece, unless a digit is split off first.
    file["model"]["vocab"]["ĠĠ"] = file["model"]["vocab"].pop("".join(file["model"]["merges"][-1]))
    file["model"]["merges"][-1] = ["Ġ", "Ġ"]
    (digits / "tokenizer.json").write_text(json.dumps(file), "utf-8")


def write_inputs(folder):
    write_models(folder / "models")
    toy_world.write(folder / "world")
    treebank = toy_treebank(60)
    for split, part in (
        ("train", treebank[:44]),
        ("dev", treebank[44:52]),
        ("test", treebank[52:]),
    ):
        write_treebank(folder / f"UD_Finnish-Toy/fi_toy-ud-{split}.conllu", part)
    texts = [" ".join(word.form for word in words[:6]) for words in treebank]
    # What a spreadsheet would take for a formula must come back as it was.
    texts[-3:] = [
        f"{start}{text}" for start, text in zip(["=", "'=", "- "], texts[-3:], strict=True)
    ]
    (folder / "probing").mkdir()
    splits = ["tr"] * 36 + ["va"] * 12 + ["te"] * 12
    lines = [f"{splits[n]}\t{['PAST', 'PRES'][n % 2]}\t{text}\n" for n, text in enumerate(texts)]
    (folder / "probing/past_present.txt").write_text("".join(lines))
    rows = [
        f"{text},{'ab'[n // 2 % 2]},{['en', 'fi'][n % 2]},{splits[n]}\n"
        for n, text in enumerate(text.replace(",", "") for text in texts)
    ]
    (folder / "=table.csv").write_text("".join(["text,label,language,split\n", *rows]))
    (folder / "pairs").mkdir()
    pairs = zip(sample_texts(1), texts, strict=False)
    (folder / "pairs/deu-eng.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")


def make(commit, folder):
    if not (inputs := HERE / "inputs.tar.xz").exists():
        write_inputs(folder / "inputs")
        pack(folder, ["inputs"], inputs)
    unpack(inputs, folder)
    subprocess.run(["git", "archive", f"--output={folder}/code.tar", commit], cwd=ROOT, check=True)
    unpack(folder / "code.tar", folder / "code")
    environment = os.environ | {"PYTHONPATH": "code", "JAXPROBE_CACHE_DIR": "cache"}
    script = [sys.executable, HERE / "in_release.py"]
    subprocess.run(script, cwd=folder, env=environment | {"JAX_PLATFORMS": "cpu"}, check=True)
    pack(folder, ["runs", "cache/features-v1", "read"], HERE / f"{commit}.tar.xz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make(sys.argv[1], Path(temporary))
