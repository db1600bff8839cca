"""Heads, sites and edits, in Flax and on the bridge, against PyTorch with hooks."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.api.scoring import score
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders import scoring as scoring_module
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.checkpoints.hub import open_checkpoint
from jaxprobe.encoders.edits import Edit
from jaxprobe.encoders.flax import encoder as flax_encoder
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.encoders.scoring import Scorer, Where, firing_counts
from tests import tiny_models
from tests.encoders.in_pytorch import Reference
from tests.tiny_models import edit_json, load, our_vectors, save_family, worst_error

# float32 rounding stays well under this, and a wrong weight or position is far over it.
TOLERANCE = 1e-4
TEXTS = ["Die Hunde sind alt.", "Ja, er ist da."]
SUBJECTS, VERBS = [(4, 9), (4, 6)], [(10, 14), (7, 10)]
SENTENCES = [Sentence(text) for text in TEXTS]
MASKED = {"auto": transformers.AutoModelForMaskedLM}
GROUPED = {"num_key_value_heads": 2}
GEMMA = GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0}


def family(kind, **settings):
    def save(folder):
        save_family(folder, kind, **settings)
        edit_json(folder / "tokenizer_config.json", bos_token="<s>")

    return save


def masked_family(kind, **settings):
    def save(folder):
        size = tiny_models.save_word_pieces(folder)
        save_family(folder, kind, **MASKED, **settings, vocab_size=size)
        for path in folder.glob("tokenizer*"):
            path.unlink()
        tiny_models.save_word_pieces(folder)

    return save


MODELS = {
    "bert": tiny_models.save_bert,
    "llama": family("llama", **GROUPED),
    "gemma2": family("gemma2", **GEMMA),
    "modernbert": masked_family("modernbert", classifier_bias=True, classifier_activation="silu"),
    "gpt2": family("gpt2"),
    "mpnet": masked_family("mpnet"),
    "untied bert": functools.partial(tiny_models.save_bert, tie_word_embeddings=False),
    "xlmr": tiny_models.save_xlmr,
    "distilbert": tiny_models.save_distilbert,
    "xlm": tiny_models.save_xlm,
    "mistral": family("mistral", **GROUPED),
    "qwen2": family("qwen2", **GROUPED, tie_word_embeddings=True),
    "qwen3": family("qwen3", **GROUPED, head_dim=8),
    "gemma3": family("gemma3_text", **GEMMA),
    "eurobert": masked_family("eurobert", **GROUPED, mask_token_id=4, mlp_bias=True),
    "mamba": family("mamba"),
    "albert": masked_family("albert", embedding_size=8),
}
# One of each kind of block, in Flax and on the bridge.
HOOKED = list(MODELS)[:6]
FURTHER = ["mbert", "xlmr", "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
REAL = ["openai-community/gpt2"]
REAL += [pytest.param(name, marks=pytest.mark.thorough) for name in FURTHER]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """From a model's name to its encoder, and transformers beside it."""

    @functools.cache
    def open_it(name):
        MODELS[name](folder := tmp_path_factory.mktemp("model"))
        encoder = load(folder, 1, tokens_per_device=256)
        return encoder, Reference(folder, encoder.causal)

    with pytest.MonkeyPatch.context() as patch:
        # So that even these vocabularies take several blocks, of which the last overlaps.
        patch.setitem(flax_encoder._HEAD_BLOCK, "cpu", 96)
        yield open_it


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=TOLERANCE)


def check_scores(encoder, reference, scorings):
    for scoring in scorings:
        expected = [reference.score(text, scoring) for text in TEXTS]
        assert_close(score(encoder, TEXTS, scoring=scoring), expected)


def check_sites(encoder, reference):
    layers, poolings = encoder.resolve_layers(["all"]), ["mean"]
    readouts = encoder.readouts(layers, poolings, ["attention", "mlp", "neurons"])
    assert {readout.layer for readout in readouts} == set(layers[1:])
    states = [reference.sites(text) for text in TEXTS]
    word = reference.tokenizer(TEXTS[0])
    pieces = sorted({word.char_to_token(character) for character in range(*SUBJECTS[0])})
    expected = {
        readout: np.stack([own.mean(0) for own in (*whole, whole[0][pieces])])
        for readout in readouts
        if (whole := [own[readout.layer, readout.site] for own in states])
    }
    ours = our_vectors(encoder, [*TEXTS, Sentence(TEXTS[0], span=SUBJECTS[0])], readouts)
    assert worst_error(ours, expected) < TOLERANCE
    return states


def check_edits(encoder, reference, scoring):
    """A rank-2 edit of the subject, with offsets, at every layer in one sweep."""
    width, random = encoder.width(Readout(0, "mean")), np.random.default_rng(0)
    reads, writes = random.normal(size=(2, 2, width)) / width**0.5
    centre, offsets = random.normal(size=width), 5 * random.normal(size=(2, 2))
    edits = [Edit(layer, reads.T, writes, centre, offsets) for layer in range(encoder.depth + 1)]
    verbs = [Sentence(text, span=span) for text, span in zip(TEXTS, VERBS, strict=True)]
    variants = [(), *([edit] for edit in edits)]
    ours = Scorer(encoder, scoring).score(verbs, variants, Where("word", SUBJECTS))

    def expected(layer, number):
        _, pieces = reference.tokens(TEXTS[number], SUBJECTS[number])

        def change(states):
            amounts = (states[:, pieces].mean(1).numpy() - centre) @ reads.T + offsets[number]
            states[:, pieces] += torch.tensor(amounts @ writes).float()[:, None]
            return states

        with reference.editing(layer, change):
            return reference.score(TEXTS[number], scoring, VERBS[number])

    assert_close(ours[1:], [[expected(edit.layer, n) for n in (0, 1)] for edit in edits])
    assert np.abs(ours[1] / ours[0] - 1).max() > 10 * TOLERANCE
    if not encoder.causal:  # nothing carries the subject to the verb after the last block
        np.testing.assert_array_equal(ours[-1], ours[0])


@pytest.mark.parametrize("name", MODELS)
def test_scores_match_transformers(opened, name):
    encoder, reference = opened(name)
    assert (encoder.backend == "torch") == (name in ("gpt2", "mpnet", "mamba", "albert"))
    check_scores(encoder, reference, ["sentence" if encoder.causal else "pll"])


@pytest.mark.parametrize("name", HOOKED)
def test_sites_and_firing_match_hooks(opened, name):
    encoder, reference = opened(name)
    states = check_sites(encoder, reference)
    own = slice(None) if encoder.causal else slice(1, -1)
    counts, tokens = firing_counts(encoder, SENTENCES, [1, 3])
    for layer in (1, 3):
        activations = np.concatenate([sites[layer, "act"][own] for sites in states])
        assert tokens == len(activations)
        np.testing.assert_array_equal(counts[layer], (activations > 0).sum(0))


@pytest.mark.parametrize("name", [*HOOKED, "mamba"])
def test_an_edit_at_every_layer_matches_hooks(opened, name):
    encoder, reference = opened(name)
    check_edits(encoder, reference, "sentence" if encoder.causal else "pll")


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2"])
def test_functions_edit_several_layers_and_a_null_one_changes_nothing(opened, name):
    encoder, reference = opened(name)
    scoring, shift = Scorer(encoder).scoring, np.linspace(-1, 1, 32, dtype=np.float32)
    with (
        reference.editing(1, lambda states: states * states),
        reference.editing(3, lambda states: states + torch.tensor(shift)),
    ):
        expected = [reference.score(text, scoring) for text in TEXTS]
    assert_close(
        score(encoder, TEXTS, edits={1: lambda h: h * h, "top": lambda h: h + shift}), expected
    )
    plain = score(encoder, TEXTS)
    np.testing.assert_array_equal(score(encoder, TEXTS, edits={1: lambda h: h}), plain)
    null = Edit(1, np.ones((32, 1)), np.zeros((1, 32)))
    np.testing.assert_array_equal(Scorer(encoder).score(SENTENCES, [[null]])[0], plain)

    def silence(states):
        states[:, reference.tokens(TEXTS[0], SUBJECTS[0])[1]] = 0
        return states

    with reference.editing(2, silence):
        expected = reference.score(TEXTS[0], scoring)
    ours = score(encoder, TEXTS[:1], edits={2: lambda h: 0 * h}, edit_spans=SUBJECTS[:1])
    assert_close(ours, [expected])


@pytest.mark.parametrize(("name", "scoring"), [("bert", "masked_word"), ("llama", "sentence")])
def test_an_edit_where_the_prediction_is_made_sees_the_states(opened, name, scoring):
    """Both forms of a pair share one pass, and a swap gives each the other context's value."""
    encoder, reference = opened(name)
    texts = ["Er da.", "Er dd.", "Wir da."]
    spans = [(4, 5), (4, 5), (5, 6)] if name == "bert" else [(3, 6), (3, 6), (4, 7)]
    words = [Sentence(text, span=span) for text, span in zip(texts, spans, strict=True)]
    scorer, where = Scorer(encoder, scoring), Where("prediction")
    states = scorer.states(words, [2, 3], where)
    direction = np.full((32, 1), 32**-0.5)
    for layer, own in states.items():
        swap = Edit(layer, direction, -direction.T, offsets=-own[[2, 2, 0]] @ direction)
        [ours] = scorer.score(words, [[swap]], where)
        for number, partner in enumerate([2, 2, 0]):
            _, place, _ = next(reference.inputs(texts[number], scoring, spans[number]))

            def change(found, place=place, h=own[number], other=own[partner]):
                np.testing.assert_allclose(found[0, place], h, atol=TOLERANCE * np.abs(h).max())
                found[0, place] += torch.tensor((other - h) @ direction @ direction.T).float()
                return found

            with reference.editing(layer, change):
                assert_close(ours[number], reference.score(texts[number], scoring, spans[number]))


@pytest.mark.parametrize("name", ["bert", "gemma2", "gpt2"])
def test_the_lens_is_the_head_on_each_layer(opened, name):
    encoder, reference = opened(name)
    scorer = Scorer(encoder)
    lens, kept = scorer.lens(SENTENCES[:1], [3, 1]), []
    top = reference.predictions(TEXTS[0], scorer.scoring)
    with (
        reference.editing(1, lambda states: kept.append(states) or states),
        reference.editing(3, lambda _: kept[0]),
    ):
        lower = reference.predictions(TEXTS[0], scorer.scoring)
    for row, (tokens, predicted) in enumerate([top, lower]):
        right = predicted[range(len(tokens)), tokens]
        np.testing.assert_array_equal(lens.tokens, tokens)
        assert_close(lens.log_probabilities[row], right)
        np.testing.assert_array_equal(lens.ranks[row], 1 + (predicted > right[:, None]).sum(1))
        np.testing.assert_array_equal(lens.best[row], predicted.argmax(1))


@pytest.mark.parametrize("name", ["xlmr", "llama"])
def test_words_add_up_to_their_sentence(opened, name):
    """XLM-R's spaces are pieces of their own here, and so must count with the next word."""
    encoder, _ = opened(name)
    words = score(encoder, [TEXTS[0]] * 4, spans=[(0, 3), (4, 9), (10, 14), (15, 19)])
    assert_close(words.sum(), score(encoder, TEXTS[:1]))


def test_lots_devices_and_streaming_change_no_score(opened, monkeypatch):
    encoder, reference = opened("bert")
    check_scores(encoder, reference, ["pll_word_l2r"])
    edit = Edit(1, np.eye(32, 1), np.eye(1, 32), offsets=np.array([[3.0], [-3.0]]))
    expected = Scorer(encoder).score(SENTENCES, [(), [edit]], Where("words"))
    monkeypatch.setattr(scoring_module, "_TOKENS_PER_LOT", 1)
    monkeypatch.setattr(scoring_module, "_WAITING_BYTES", 1)
    for count, budget in [(8, None), (1, encoder.memory_needed() - 1)]:
        other = load(encoder.checkpoint.folder, count, tokens_per_device=256, memory_budget=budget)
        assert ("a block at a time" in other.plan_note()) == bool(budget)
        ours = Scorer(other).score(SENTENCES, [(), [edit]], Where("words"))
        np.testing.assert_allclose(ours, expected, rtol=1e-5)  # other shapes sum in another order


def test_a_random_control_keeps_each_changes_length_and_sign():
    random = np.random.default_rng(0)
    edit = Edit(1, random.normal(size=(16, 3)), random.normal(size=(3, 16)))
    control, amounts = edit.at_random(1), random.normal(size=(5, 3))
    lengths = [np.linalg.norm(amounts @ own.writes, axis=1) for own in (edit, control)]
    np.testing.assert_allclose(*lengths)
    assert np.abs(control.writes - edit.writes).min() > 0
    assert len({edit.digest, control.digest, edit.at_random(2).digest}) == 3
    assert control.digest == edit.at_random(1).digest


def test_what_cannot_be_scored_is_never_cut_or_guessed(opened):
    encoder, _ = opened("bert")
    words = [("a b", (2, 3)), ("a bb", (2, 4)), ("a ሰ", (2, 3)), ("a " * 200, (0, 1))]
    sentences = [Sentence(text, span=span) for text, span in words]
    [scores] = Scorer(encoder, "masked_word").score(sentences)
    assert np.isnan(scores).tolist() == [False, True, True, True]
    with pytest.raises(JaxprobeError, match="Sentence 1 cannot be scored"):
        score(encoder, ["a", "a " * 200])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": "sentence"}, "does not suit a masked model"),
        ({"scoring": "masked_word"}, "by its span"),
        ({"edits": {4: abs}}, "layer"),
        ({"edits": {1: lambda h: h - h.mean(-2, keepdims=True)}}, "from that token alone"),
        ({"edits": {1: lambda h: h[..., :3]}}, "the shape that it takes"),
        ({"edits": {1: lambda h: h / 0}}, "NaN"),
    ],
)
def test_bad_requests_are_refused(opened, options, message):
    with pytest.raises(JaxprobeError, match=message):
        score(opened("bert")[0], TEXTS, **options)


@pytest.mark.parametrize("name", ["bert", "llama", "mpnet"])
def test_a_checkpoint_without_a_head_is_refused_by_name(opened, name, tmp_path):
    folder = shutil.copytree(opened(name)[0].checkpoint.folder, tmp_path / "headless")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    body = {key: tensors[key] for key in tensors if not key.startswith(("cls.", "lm_head."))}
    safetensors.numpy.save_file(body, folder / "model.safetensors")
    with pytest.raises(JaxprobeError, match=r"headless has no language-model head.* lacks"):
        score(folder, TEXTS)
    with pytest.raises(JaxprobeError, match="weights are random"):
        score(f"random:{folder}", TEXTS)


def test_a_tied_head_is_refused_once_another_was_trained(opened, tmp_path):
    folder = shutil.copytree(opened("qwen2")[0].checkpoint.folder, tmp_path / "model")
    edit_json(folder / "config.json", architectures=["Qwen2ForSequenceClassification"])
    with pytest.raises(JaxprobeError, match="saved as Qwen2ForSequenceClassification"):
        score(folder, TEXTS)


def test_a_tied_head_loads_while_other_threads_load(opened):
    folder = opened("gpt2")[0].checkpoint.folder
    with ThreadPoolExecutor(4) as threads:
        heads = set(threads.map(lambda _: load(folder, 1).head_fingerprint(), range(4)))
    assert heads == {opened("gpt2")[0].head_fingerprint()}


def test_sites_and_edits_are_refused_where_there_are_none(opened):
    for encoder in (
        opened("mamba")[0],
        opened("albert")[0],
        jaxprobe.load_encoder(lambda texts: np.ones((len(texts), 2))),
    ):
        with pytest.raises(JaxprobeError, match="The site `mlp`"):
            encoder.readouts([1], ["mean"], ["mlp"])
    with pytest.raises(JaxprobeError, match="from 1 to 3"):
        opened("bert")[0].readouts([0], ["mean"], ["mlp"])
    with pytest.raises(JaxprobeError, match="no plain stack of blocks"):
        score(opened("albert")[0], TEXTS, edits={1: abs})


@pytest.mark.real_weights
@pytest.mark.parametrize("name", REAL)
def test_real_weights(name):
    try:
        folder = open_checkpoint(parse_encoder_name(name)).folder
    except JaxprobeError as error:
        pytest.skip(str(error))
    encoder = load(folder, 1, tokens_per_device=128)
    reference = Reference(folder, encoder.causal)
    check_scores(encoder, reference, ["sentence"] if encoder.causal else ["pll", "pll_word_l2r"])
    check_sites(encoder, reference)
    check_edits(encoder, reference, "sentence" if encoder.causal else "pll")
    scorer = Scorer(encoder)
    lens = scorer.lens(SENTENCES[:1], [encoder.depth])
    tokens, predicted = reference.predictions(TEXTS[0], scorer.scoring)
    assert_close(lens.log_probabilities.sum(), predicted[range(len(tokens)), tokens].sum())
    np.testing.assert_array_equal(lens.best[0], predicted.argmax(1))
    if not encoder.causal:
        ours = score(encoder, ["The dogs are old."], scoring="masked_word", spans=[(9, 12)])
        assert_close(ours, reference.score("The dogs are old.", "masked_word", (9, 12)))
