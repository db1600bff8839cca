"""Scores, sites and edits as a researcher would get them from transformers, with hooks by name."""

import contextlib

import numpy as np
import torch
import transformers

# The list of blocks; and in each, what gives the attention's and the feed-forward's outputs, what
# reads the neurons, and the nonlinearity.
_BERT = ("attention.output.dense", "output.dense", "output.dense", "intermediate")
_LLAMA = ("layers", "self_attn", "mlp", "mlp.down_proj", "mlp.act_fn")
MODULES = {
    "bert": ("encoder.layer", *_BERT),
    "xlm-roberta": ("encoder.layer", *_BERT),
    "mpnet": ("encoder.layer", "attention.attn", *_BERT[1:]),
    "llama": _LLAMA,
    "gemma2": ("layers", "post_attention_layernorm", "post_feedforward_layernorm", *_LLAMA[3:]),
    "modernbert": ("layers", "attn", "mlp", "mlp.Wo", "mlp.act"),
    "gpt2": ("h", "attn", "mlp", "mlp.c_proj", "mlp.act"),
    "mamba": ("layers",),
}


def first(value):
    return value[0] if isinstance(value, tuple) else value


class Reference:
    """One sentence at a time, with no padding and no neighbours."""

    def __init__(self, folder, causal):
        auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.model = auto.from_pretrained(folder, **options).eval().requires_grad_(False)
        self.tokenizer, self.causal = transformers.AutoTokenizer.from_pretrained(folder), causal

    @property
    def blocks(self):
        return self.model.base_model.get_submodule(MODULES[self.model.config.model_type][0])

    def tokens(self, text, span=None):
        """All the ids, and the places of the text's own or of those that overlap `span`."""
        encoded = self.tokenizer(text, add_special_tokens=not self.causal)
        ids = [self.tokenizer.bos_token_id] * self.causal + encoded.input_ids
        places = range(1, len(ids) - (not self.causal))
        if span:
            found = {encoded.char_to_token(character) for character in range(*span)} - {None}
            places = sorted(place + self.causal for place in found)
        return ids, list(places)

    def inputs(self, text, scoring, span=None):
        """For each scored token: what the model reads, where it predicts, and the token."""
        ids, places = self.tokens(text, span)
        if span and not self.tokenizer.decode(ids[places[0] - 1]).strip():  # a bare space
            places.insert(0, places[0] - 1)
        for place in places:
            if self.causal:
                yield ids, place - 1, ids[place]
                continue
            hidden = {place}
            if scoring == "pll_word_l2r":
                words = self.tokenizer(text).word_ids()
                hidden = {at for at in range(place, len(ids)) if words[at] == words[place]}
            mask = self.tokenizer.mask_token_id
            yield [mask if at in hidden else own for at, own in enumerate(ids)], place, ids[place]

    def predictions(self, text, scoring, span=None):
        """Each scored token, and the log-probabilities of the whole vocabulary in its place."""
        rows, places, tokens = zip(*self.inputs(text, scoring, span), strict=True)
        logits = self.model(torch.tensor(rows[:1] if self.causal else rows)).logits
        logits = logits.expand(len(rows), -1, -1)[range(len(rows)), places]
        return np.array(tokens), logits.double().log_softmax(-1).numpy()

    def score(self, text, scoring, span=None):
        tokens, predicted = self.predictions(text, scoring, span)
        return predicted[range(len(tokens)), tokens].sum()

    def editing(self, layer, change):
        """`change` takes and gives the states (sentence, token, width) of that layer."""

        def before(_, arguments):
            return change(arguments[0].clone()), *arguments[1:]

        def after(_, __, output):
            changed = change(first(output).clone())
            return (changed, *output[1:]) if isinstance(output, tuple) else changed

        if layer == 0:
            return self.blocks[0].register_forward_pre_hook(before)
        return self.blocks[layer - 1].register_forward_hook(after, prepend=True)

    def sites(self, text):
        """Token states by layer and site, for the text as `encode` reads it."""
        states, names = {}, MODULES[self.model.config.model_type][1:]

        def keep(layer, site):
            def hook(_, arguments, output):
                states[layer, site] = first(arguments if site == "neurons" else output)[0].numpy()

            return hook

        with contextlib.ExitStack() as stack:
            for layer, block in enumerate(self.blocks, 1):
                for site, name in zip(("attention", "mlp", "neurons", "act"), names, strict=True):
                    module = block.get_submodule(name)
                    stack.enter_context(module.register_forward_hook(keep(layer, site)))
            self.model(torch.tensor([self.tokenizer(text).input_ids]))
        return states
