"""Each task's rules, checked on the written files against the source trees alone."""

import collections
import itertools
import json
import math

from jaxprobe.data.task_files.examples import TASK_FILES

_SAME_TO_A_READER = str.maketrans("‘’`“”–—", "'''\"\"--", " ")


def read_rows(folder, task):
    text = (folder / f"{TASK_FILES[task]}.txt").read_text("utf-8")
    return [tuple(line.split("\t")) for line in text.removesuffix("\n").split("\n")]


def read_record(folder):
    return json.loads((folder / "tasks.json").read_text("utf-8"))


def text_of(words):
    return " ".join(word.form for word in words)


class Source:
    def __init__(self, sentences):
        distinct = {}
        for words in sentences:
            distinct.setdefault(text_of(words).casefold().translate(_SAME_TO_A_READER), words)
        self.trees = {text_of(words): words for words in distinct.values()}
        self.folded = {text.casefold(): words for text, words in self.trees.items()}
        forms = [[word.form for word in words] for words in distinct.values()]
        self.frequency = collections.Counter(itertools.chain(*forms))
        self.bigrams = collections.Counter(itertools.chain(*map(itertools.pairwise, forms)))


def check_task(folder, task, source):
    rows, record = read_rows(folder, task), read_record(folder)["tasks"][task]
    originals = _RULES[task](rows, source, record)
    assert len({text_of(words).casefold() for words in originals}) == len(rows)
    assert len({text for _, _, text in rows}) == len(rows)
    assert all(5 <= len(words) <= 28 for words in originals)

    assert [split for split, _ in itertools.groupby(row[0] for row in rows)] == ["tr", "va", "te"]
    counts = collections.Counter(row[:2] for row in rows)
    labels = {label for _, label, _ in rows}
    unit = record["sizes"]["test"] // len(labels)
    shares = {"tr": 10, "va": 1, "te": 1}
    assert counts == {(split, label): unit * shares[split] for split in shares for label in labels}
    assert len(labels) == record["classes"]
    training = [label for split, label, _ in rows if split == "tr"]
    assert training != training[: len(labels)] * (10 * unit) and training != sorted(training)


def root_of(words):
    (root,) = [word for word in words if word.head == 0]
    return root


def features(word):
    return dict(pair.split("=") for pair in word.feats.split("|") if "=" in pair)


def assert_one_split_each(pairs):
    pairs = {(split, form.casefold()) for split, form in pairs}
    assert len(pairs) == len({form for _, form in pairs})


def sentence_length(rows, source, record):
    ranges = dict(
        zip("012345", [(5, 8), (9, 12), (13, 16), (17, 20), (21, 24), (25, 28)], strict=True)
    )
    for _, label, text in rows:
        low, high = ranges[label]
        assert low <= len(source.trees[text]) <= high and low <= len(text.split()) <= high
    assert record["classes"] == 6
    return [source.trees[text] for _, _, text in rows]


def word_content(rows, source, record):
    targets = {label for _, label, _ in rows}
    assert len(targets) >= 50 and all(len(word) >= 4 and word.islower() for word in targets)
    highest = sorted(source.frequency.values(), reverse=True)[record["first_rank"] - 1]
    assert all(source.frequency[word] <= highest for word in targets)
    for _, label, text in rows:
        assert [token for token in text.split() if token.lower() in targets] == [label]
    return [source.trees[text] for _, _, text in rows]


def tree_depth(rows, source, record):
    def depth(words, node):
        return 1 + max((depth(words, word) for word in words if word.head == node.id), default=0)

    lengths = collections.defaultdict(collections.Counter)
    for split, label, text in rows:
        words = source.trees[text]
        assert depth(words, root_of(words)) == int(label)
        lengths[label][split, len(words)] += 1
    assert set(lengths) == set("34567")
    assert all(counts == lengths["3"] for counts in lengths.values())
    return [source.trees[text] for _, _, text in rows]


def bigram_shift(rows, source, record):
    by_bag = collections.defaultdict(list)
    for text, words in source.trees.items():
        by_bag[tuple(sorted(text.split()))].append(words)

    def undo(text):
        tokens = text.split()
        for words in by_bag[tuple(sorted(tokens))]:
            moved = [i for i, token in enumerate(text_of(words).split()) if token != tokens[i]]
            if len(moved) == 2 and moved[0] + 1 == moved[1]:
                assert moved[0] > 0
                tags = [word.upos for word in words for _ in word.form.split()]
                assert "PUNCT" not in (tags[moved[0]], tags[moved[1]])
                return words
        raise AssertionError(f"no swap undoes {text!r}")

    for _, label, text in rows:
        assert (text in source.trees) == {"O": True, "I": False}[label]
        assert '"' not in text and "«" not in text
    return [source.trees[text] if label == "O" else undo(text) for _, label, text in rows]


def inflection(deprel, feature):
    def rule(rows, source, record):
        targets = []
        for split, label, text in rows:
            words = source.trees[text]
            head = 0 if deprel == "root" else root_of(words).id
            (target,) = [word for word in words if (word.head, word.deprel) == (head, deprel)]
            assert features(target)[feature] == label
            if deprel == "root":
                assert features(target).get("VerbForm", "Fin") == "Fin"
            else:
                assert target.upos == "NOUN"
            assert record["frequency"][0] <= source.frequency[target.form] <= record["frequency"][1]
            targets.append((split, target.form))
        assert_one_split_each(targets)
        return [source.trees[text] for _, _, text in rows]

    return rule


def coordination_inversion(rows, source, record):
    def undo(text):
        """Tries every way to read the line as B, the joining words, A and final marks."""
        tokens = text.casefold().split()
        for size, joining, marks in itertools.product(range(1, len(tokens)), (1, 2), range(4)):
            end = len(tokens) - marks
            parts = tokens[size + joining : end], tokens[size : size + joining], tokens[:size]
            words = source.folded.get(" ".join([*itertools.chain(*parts), *tokens[end:]]))
            joiners = [word.deprel for word in (words or [])[len(parts[0]) :][:joining]]
            if joiners in (["cc"], ["punct", "cc"]):
                assert all(word.deprel == "punct" for word in words[end:])
                # Only the two first letters may change case.
                assert (
                    len(
                        collections.Counter(text.split())
                        - collections.Counter(text_of(words).split())
                    )
                    <= 2
                )
                return words
        raise AssertionError(f"no inversion undoes {text!r}")

    originals, longer = [], collections.Counter()
    for split, label, text in rows:
        assert text[0].isupper() and (text in source.trees) == {"O": True, "I": False}[label]
        originals.append(words := source.trees[text] if label == "O" else undo(text))
        root = root_of(words)
        (joiner,) = [word for word in words if word.deprel.split(":")[0] == "cc"]
        (second,) = [w for w in words if w.head == root.id and w.deprel.startswith("conj")]
        assert joiner.head == second.id
        for head in root, second:
            assert head.upos == "VERB" or any(
                w.head == head.id and "cop" in w.deprel for w in words
            )
        before = joiner.id - 1 - (words[joiner.id - 2].deprel == "punct")
        after = max(word.id for word in words if word.deprel != "punct") - joiner.id
        longer[split, label, (before > after) - (before < after)] += 1
    for split, label in itertools.product(("tr", "va", "te"), "OI"):
        # A split is a stretch of an even mix, so each end of it can be out by one.
        assert abs(longer[split, label, 1] - longer[split, label, -1]) <= 2
        assert longer[split, "O", 0] == longer[split, "I", 0]
    return originals


def odd_man_out(rows, source, record):
    by_half = collections.defaultdict(list)
    for text, words in source.trees.items():
        tokens = tuple(text.split())
        for key in (
            (len(tokens), tokens[: len(tokens) // 2], 0),
            (len(tokens), tokens[len(tokens) // 2 :], 1),
        ):
            by_half[key].append(words)
    tags = {(word.form, word.upos) for words in source.trees.values() for word in words}
    low, high = record["frequency"]

    def is_allowed(words, i, new):
        left, old, right = (word.form for word in words[i - 1 : i + 2])
        counts = [
            source.bigrams[pair] for pair in ((left, new), (left, old), (new, right), (old, right))
        ]
        return (
            words[i].upos in ("NOUN", "VERB")
            and (new, words[i].upos) in tags
            and all(low <= source.frequency[form] <= high for form in (old, new))
            and all(counts)
            and abs(math.log(counts[0]) - math.log(counts[1])) <= 1
            and abs(math.log(counts[2]) - math.log(counts[3])) <= 1
        )

    def undo(text):
        tokens = tuple(text.split())
        half = len(tokens) // 2
        for words in (
            by_half[len(tokens), tokens[:half], 0] + by_half[len(tokens), tokens[half:], 1]
        ):
            changed = [i for i, word in enumerate(words) if word.form != tokens[i]]
            i = changed[0]
            if len(changed) == 1 and 0 < i < len(words) - 1 and is_allowed(words, i, tokens[i]):
                yield words, tokens[i]

    originals = {text: source.trees[text] for _, label, text in rows if label == "O"}
    replacements = []
    for split, _, text in (row for row in rows if row[1] == "C"):
        assert text not in source.trees
        # Where two sources differ in just the replaced word, either could be the original.
        words, new = next(one for one in undo(text) if text_of(one[0]) not in originals)
        originals[text_of(words)] = words
        replacements.append((split, new))
    assert_one_split_each(replacements)
    return originals.values()


_RULES = {
    "SentLen": sentence_length,
    "WC": word_content,
    "TreeDepth": tree_depth,
    "BiShift": bigram_shift,
    "SubjNum": inflection("nsubj", "Number"),
    "ObjNum": inflection("obj", "Number"),
    "CoordInv": coordination_inversion,
    "SOMO": odd_man_out,
    "Tense": inflection("root", "Tense"),
}
