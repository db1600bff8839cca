"""That every work runs and checks agreement. No test judges a speed."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers

import jaxprobe
from jaxprobe.benchmark import bench, made_up, process
from jaxprobe.benchmark.peers.encoders import Model, OpenVino, Transformers
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.flax.encoder import FlaxEncoder
from jaxprobe.system.devices import Tuning
from tests.support import command, sample_texts
from tests.tiny_models import save_family


@pytest.fixture
def benchmark(tiny_bert, tmp_path, monkeypatch):
    """Runs the command at toy size, and returns its JSON."""
    monkeypatch.setattr("jaxprobe.benchmark.training.core_count", lambda: 1)
    monkeypatch.setattr(bench, "core_count", lambda: 1)
    monkeypatch.setattr(process, "_NOT_INHERITED", ())  # new processes share the tests' programs

    def run(*flags, status=0):
        toy = [f"--encoder={tiny_bert}", "--sentences=2", "--repeats=1", "--paper_sentences=10"]
        out = tmp_path / "times.json"
        assert command("benchmark", *toy, f"--out={out}", *flags) == status
        return json.loads(out.read_text())

    return run


def figures_of(sheet):
    return {figure["measure"]: figure["value"] for figure in sheet["figures"]}


@pytest.mark.thorough
def test_every_side_runs_and_agrees(benchmark, capsys, cache_dir):
    comparisons = benchmark("--work=encoding,probes", "--sweep_sentences=30", "--peers=all")[
        "comparisons"
    ]
    peers = [comparison["peer"].partition(",")[0] for comparison in comparisons]
    assert peers == ["transformers", "OpenVINO", "ONNX Runtime", "plain PyTorch loop", "fused Adam"]
    encoding, openvino, onnx, training, _ = comparisons
    assert max(side["difference"] for side in (encoding, openvino, onnx)) < 1e-4
    assert training["profile"]["macro_f1"] > 0.4  # the majority value scores 0.35
    assert encoding["speedup"] == encoding["peer_seconds"][0] / encoding["seconds"][0]
    assert "Speed-up" in capsys.readouterr().out
    assert not list(cache_dir.glob("benchmark-*"))


def test_every_turn_encodes_everything(benchmark, monkeypatch, tmp_path):
    counts, encode = [], FlaxEncoder.encode

    def counting(encoder, sentences, readouts, needed):
        counts.append(needed.sum())
        return encode(encoder, sentences, readouts, needed)

    monkeypatch.setattr(FlaxEncoder, "encode", counting)
    treebank = made_up.write_treebank(tmp_path, [Sentence(text) for text in sample_texts(1)])
    work = ["--work=long_encoding", f"--treebanks={treebank}", "--peers=transformers"]
    (comparison,) = benchmark(*work, "--repeats=2")["comparisons"]
    assert (counts, len(comparison["seconds"])) == ([12] * 3, 2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("modernbert", {"auto": transformers.AutoModelForMaskedLM, "local_attention": 8}),
    ],
)
def test_rotary_models(benchmark, tmp_path, kind, settings):
    save_family(folder := tmp_path / kind, kind, **settings)
    work = ["--work=encoding", f"--encoder={folder}", "--peers=transformers"]
    (comparison,) = benchmark(*work)["comparisons"]
    assert comparison["difference"] < 1e-4
    modules = transformers.AutoModel.from_pretrained(folder).modules()
    weights = sum(part.weight.numel() for part in modules if isinstance(part, torch.nn.Linear))
    profile = comparison["profile"]
    assert profile["gflop_in_dense_layers"] == pytest.approx(2e-9 * profile["tokens"] * weights)


def test_the_peer_pools_the_same_words(tiny_bert):
    chosen = [(text, text.split()[place]) for place in (0, -1) for text in sample_texts(1)[:5]]
    words = [
        Sentence(text, span=(text.index(word), text.index(word) + len(word)))
        for text, word in chosen
    ]
    peer = Transformers(Model(tiny_bert, "float32", "highest", 160, "cpu"))
    texts, _, spans, *_ = zip(*words, strict=True)
    ours = jaxprobe.encode(tiny_bert, texts, spans=spans)
    np.testing.assert_allclose(peer.encode_words(words, 2, 1), list(ours.values()), atol=1e-4)


@pytest.mark.thorough
def test_a_whole_run_agrees_with_its_peer(benchmark):
    (whole,) = benchmark("--work=whole_run", "--sweep_sentences=20")["comparisons"]
    assert whole["work"] == "A whole run: 280 sentences, 88 distinct probes"
    assert whole["profile"]["steps"] == pytest.approx(whole["profile"]["peer_steps"], rel=0.2)


@pytest.mark.thorough
def test_a_table_agrees_with_scikit_learn(benchmark, tmp_path):
    texts = [text for text in sample_texts(12) if "," not in text and '"' not in text]
    lines = (f"{text},{text.isascii()}\n" for text in texts)
    (table := tmp_path / "table.csv").write_text("".join(["text,label\n", *lines]), "utf-8")
    (result,) = benchmark("--work=table", f"--table={table}")["comparisons"]
    assert result["peer"].endswith("scikit-learn")
    assert result["profile"]["accuracy"] > 0.7


@pytest.mark.thorough
def test_a_word_sweep_agrees_with_its_peer(benchmark):
    (words,) = benchmark("--work=words", "--memory_limit=3GB")["comparisons"]
    assert words["work"].endswith("sentences, 4 distinct probes")
    assert 0 < words["profile"]["peak_bytes"] < words["profile"]["memory_limit_bytes"] == 3e9


@pytest.fixture
def runs_in_this_process(monkeypatch, capfd):
    """Saves the start-up of the timed runs, and lists their flags."""
    commands, start = [], subprocess.Popen

    def run_here(arguments, stdout, **options):
        commands.append(arguments[3:])
        assert command(*arguments[3:]) == 0
        stdout.write("".join(capfd.readouterr()))
        return start(["true"])

    monkeypatch.setattr(process, "subprocess", type("Here", (), {"Popen": staticmethod(run_here)}))
    return commands


def test_host(benchmark, runs_in_this_process):
    host, dry_runs = map(figures_of, benchmark("--work=host")["sheets"])
    alone = host["Processor time of tokenizers' encode_batch alone, s"]
    assert host["The run ÷ encode_batch"] == host["Processor time, s"] / alone
    assert {"Stage: encode, s", "Stage: probe, s", "Stage: report, s"} < set(host)
    wanted = {"--config=choenni2022", "--set=probe.hidden=4", "--set=char_ngrams=False"}
    assert wanted < set(runs_in_this_process[0])
    assert [flags[-1] for flags in runs_in_this_process[1:]] == ["--dry_run"] * len(dry_runs)


def test_scaling(benchmark, runs_in_this_process, monkeypatch):
    run = process.run
    monkeypatch.setattr(
        process, "run", lambda *given: run(*given, "--tasks=81A", "--set=probe.patience=20")
    )
    few, more, seeded = benchmark("--work=scaling", "--sweep_sentences=20")["scaling"]
    assert few["probe_steps"] * 10 == seeded["probe_steps"] > more["probe_steps"]
    assert more["probe_steps"] > few["probe_steps"]


@pytest.mark.thorough
def test_devices(benchmark, monkeypatch):
    monkeypatch.setattr("jaxprobe.benchmark.narrow.tuning_for", lambda _: Tuning(4, 256))
    sweep, few = benchmark("--work=devices")["sheets"]
    assert sweep["work"] == "88 probes on 8 simulated devices"
    assert few["work"] == "23 probes on 8 simulated devices"
    assert 0 < figures_of(sweep)["utilisation.tokens"] <= 1
    assert 0 < figures_of(few)["utilisation.probe_steps"] <= 1


def test_accelerator_needs_no_encoder_and_gives_one_table(benchmark, capsys):
    work = ["--work=accelerator", "--model_shape=1x16", "--encoder=/no/such/model"]
    (sheet,) = benchmark(*work)["sheets"]
    figures = figures_of(sheet)
    assert figures["Error in float32"] < 1e-5 < figures["Error in bfloat16"] < 5e-2
    assert sum(measure.startswith("The paper's run") for measure in figures) == 6
    rates = [figure for figure in sheet["figures"] if " a second" in figure["measure"]]
    assert [bool(rate["value"] and rate["peer_value"]) for rate in rates] == [True] * 6
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(table) == len(figures) + 2


def test_made_up_sentences_are_as_long_as_real_ones(tmp_path):
    (lexicon := made_up.Lexicon(2000)).save_tokenizer(tmp_path)
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    sentences = lexicon.sentences(100)
    ids = np.concatenate(tokenizer([sentence.text for sentence in sentences]).input_ids)
    assert (len(tokenizer), len(set(sentences))) == (2000, 1400)
    assert tokenizer.unk_token_id not in ids
    assert len(ids) / len(sentences) == pytest.approx(13, abs=0.5)


def test_disagreement_voids_the_times(benchmark, monkeypatch, capsys):
    benchmark("--work=bfloat16")
    run = Transformers._run
    monkeypatch.setattr(Transformers, "_run", lambda *inputs: run(*inputs)[::-1])
    benchmark("--work=bfloat16", "--peers=transformers", status=1)
    assert "void" in capsys.readouterr().err


def test_openvino_cannot_import_its_telemetry(tmp_path, monkeypatch):
    (tmp_path / "openvino_telemetry.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "openvino_telemetry", raising=False)
    assert OpenVino.obstacle(Model(tmp_path, "float32", "highest", 8, "cpu")) is None
    with pytest.raises(ImportError):
        import openvino_telemetry  # noqa: F401
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--work=probe", "Did you mean 'probes'"),
        ("--work=long_encoding", "--treebanks"),
        ("--work=words --treebanks=absent", "there is no absent"),
        ("--peers=openvin", "Did you mean 'openvino'"),
        ("--work=probes --peers=openvino", "plain_loop"),
        ("--model_shape=12", "DEPTHxWIDTH"),
    ],
)
def test_bad_flags(flag, message, capsys):
    assert command("benchmark", *flag.split()) == 1
    assert message in capsys.readouterr().err


def test_the_sides_take_turns():
    calls = []
    bench.interleave({"a": lambda: calls.append("ours"), "b": lambda: calls.append("peer")}, 2)
    assert calls == ["ours", "peer", "ours", "peer"]


@pytest.mark.parametrize("best", [1, 4, 8, 32])
def test_a_peer_gets_its_best_setting(best, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def work(setting):
        clock[0] += 1 + abs(setting - best)

    assert bench.fastest(work, [1, 2, 4, 8, 16, 32], start=2) == best
