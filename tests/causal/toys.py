"""Pairs whose words are single letters, and a model built by hand whose workings are known."""

import itertools

import pandas as pd
import tokenizers
import torch
import transformers

NOUNS = [f"n{number}" for number in range(16)]


def letter_pairs():
    """Each subject has two pieces in the tiny models. German has test rows only."""
    rows = []
    for language, stems, middles in (("en", "abcdefgh", "kl"), ("de", "mnop", "tu")):
        for stem, middle, (ending, good, bad) in itertools.product(stems, middles, ["rvz", "szv"]):
            rows.append(
                {
                    "good": f"{stem}{ending} {middle} {good} .",
                    "bad": f"{stem}{ending} {middle} {bad} .",
                    "label": ending,
                    "word": 0,
                    "group": stem + middle,
                    "language": language,
                    "split": "train" if stem in "abcde" else "test",
                }
            )
    return pd.DataFrame(rows)


def planted_pairs(bit):
    """A noun's lowest bit is its number, which the verb agrees with. The label is another bit."""
    rows = []
    for number, place in itertools.product(range(len(NOUNS)), ("here", "there")):
        verbs = ("are", "is") if number % 2 else ("is", "are")
        good, bad = (f"{NOUNS[number]} {place} {verb}" for verb in verbs)
        split = "train" if number < 8 else "test"
        rows.append(
            {"good": good, "bad": bad, "label": number >> bit & 1, "word": 0, "split": split}
        )
    return pd.DataFrame(rows)


def save_planted(folder):
    """A noun's embedding holds its four bits. Block 2 copies only the lowest, for the head."""
    words = ["<s>", "is", "are", "here", "there", *NOUNS]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<s>")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=splitter, bos_token="<s>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(words), num_hidden_layers=3, **sizes)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weights in model.named_parameters():
        weights.fill_(float("norm" in name))
    table, attention = model.model.embed_tokens.weight, model.model.layers[1].self_attn
    table[:, 7] = 1
    table[5:, :4] = torch.tensor([[2 * (n >> bit & 1) - 1 for bit in range(4)] for n in range(16)])
    attention.v_proj.weight[0, 0] = attention.o_proj.weight[4, 0] = 1
    model.lm_head.weight[1:3, 4] = torch.tensor([-1, 1])
    model.save_pretrained(folder)
    return folder


def write_for_the_manual(folder):
    """The files that docs/using.md names."""
    pairs = letter_pairs()
    pairs.query("language == 'en'").to_csv(folder / "subject_number.csv")
    pairs.drop(columns="word").to_csv(folder / "number_across_languages.csv")
    for name in ("blimp/data", "clams/de_evalset"):
        (folder / name).mkdir(parents=True)
    few = pairs[["good", "bad"]].head(6)
    few.to_json(folder / "blimp/data/anaphor_gender_agreement.jsonl", orient="records", lines=True)
    lines = (f"True\t{good}\nFalse\t{bad}\n" for good, bad in few.to_numpy())
    (folder / "clams/de_evalset/simple_agrmt.txt").write_text("".join(lines))
