import concurrent.futures
import threading

import numpy as np
import pytest
from sklearn.feature_extraction.text import HashingVectorizer

from jaxprobe import JaxprobeError
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncodedBatch, Encoder, Readout
from jaxprobe.vectors import store, writer
from jaxprobe.vectors.encoding import Encoding
from jaxprobe.vectors.ngrams import NgramVectors
from jaxprobe.vectors.shards import KEY_DTYPE, ShardFolder, WantedKeys
from tests.support import sample_texts

LOW, HIGH = Readout(1, "mean"), Readout(2, "mean")


class NumberEncoder(Encoder):
    """The text "7" gives the vector [7, layer]. Batches come in reverse."""

    depth, fingerprint, arithmetic = 2, "numbers", "float32-highest"
    screen = memory_needed = None

    def __init__(self, before_batch=lambda count: None, **attributes):
        self.before_batch = before_batch
        vars(self).update(attributes)

    def width(self, readout):
        return 2

    def encode(self, sentences, readouts, needed):
        for count, index in enumerate(reversed(np.flatnonzero(needed))):
            self.before_batch(count)
            vectors = {r: np.float32([[float(sentences[index].text), r.layer]]) for r in readouts}
            yield EncodedBatch(np.array([index]), vectors)


def fill(cache_dir, numbers, readouts=(LOW,), encoder=None, language=""):
    """Checks the vectors, and returns how many sentences had to be encoded."""
    sentences = [Sentence(str(number), language) for number in numbers]
    wanted = Encoding(cache_dir, encoder or NumberEncoder(), "numbers", sentences)
    encoded = store.fill(wanted, readouts)
    assert list(wanted.vectors) == list(readouts)
    for readout, vectors in wanted.vectors.items():
        assert vectors.read().tolist() == [[number, readout.layer] for number in numbers]
    return encoded


def test_each_sentence_is_encoded_once(cache_dir):
    assert fill(cache_dir, [3, 1, 3, 2]) == 3
    assert fill(cache_dir, [2, 3]) == 0
    assert fill(cache_dir, range(10)) == 7
    assert fill(cache_dir, range(5), [LOW, HIGH]) == 5
    assert fill(cache_dir, range(12), [LOW, HIGH]) == 7
    assert fill(cache_dir, range(12), [HIGH, LOW]) == 0


@pytest.mark.parametrize("change", [{"fingerprint": "other"}, {"arithmetic": "float32-high-gpu"}])
def test_other_weights_or_precision_share_nothing(cache_dir, change):
    fill(cache_dir, range(4))
    assert fill(cache_dir, range(4), encoder=NumberEncoder(**change)) == 4


@pytest.mark.parametrize(("uses_language", "expected"), [(False, 0), (True, 4)])
def test_language_counts_only_where_the_model_uses_it(cache_dir, uses_language, expected):
    encoder = NumberEncoder(uses_language=uses_language)
    fill(cache_dir, range(4), encoder=encoder, language="da")
    assert fill(cache_dir, range(4), encoder=encoder, language="sv") == expected


@pytest.mark.parametrize("kept_bytes", [0, 5, 140, 200, -1])
def test_a_truncated_shard_is_encoded_again(cache_dir, kept_bytes):
    fill(cache_dir, range(4))
    (shard,) = cache_dir.rglob("*.shard")
    fill(cache_dir, range(6))
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    assert fill(cache_dir, range(6)) == 4
    assert fill(cache_dir, range(6)) == 0


def test_a_change_to_any_byte_of_a_shard_never_gives_other_vectors(cache_dir):
    fill(cache_dir, range(4))
    (shard,) = cache_dir.rglob("*.shard")
    intact = shard.read_bytes()
    encoded = []
    for place in range(0, len(intact), 3):
        shard.write_bytes(intact[:place] + bytes([intact[place] ^ 0x10]) + intact[place + 1 :])
        encoded.append(fill(cache_dir, range(4)))  # which checks the vectors
    assert encoded.count(4) > len(encoded) / 2


def test_an_interruption_keeps_what_was_done(cache_dir):
    def interrupt(count):
        if count == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fill(cache_dir, range(10), encoder=NumberEncoder(interrupt))
    assert fill(cache_dir, range(10)) == 4


def test_two_runs_at_once(cache_dir, monkeypatch):
    monkeypatch.setattr(writer, "_BUFFER_BYTES", 20)
    in_step = threading.Barrier(2, timeout=60)
    encoder = NumberEncoder(lambda count: in_step.wait())
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(fill, cache_dir, range(s, s + 30), encoder=encoder) for s in (0, 3)]
        assert [run.result() for run in runs] == [30, 30]
    assert fill(cache_dir, range(33)) == 0
    assert not list(cache_dir.rglob("*.partial"))


def test_nan_is_refused_and_never_stored(cache_dir):
    with pytest.raises(JaxprobeError, match="NaN"):
        fill(cache_dir, ["nan"])
    assert not list(cache_dir.rglob("*.shard"))


def test_keys_that_end_in_zero_bytes(tmp_path):
    keys = np.array([b"a" * 15 + b"\0", b"\0" * 16, b"a" * 16], KEY_DTYPE)
    folder = ShardFolder(tmp_path, 1)
    folder.add(keys, np.arange(2), np.float32([[1], [2]]))
    ((rows, load),) = folder.chunks(WantedKeys(keys))
    assert (rows.tolist(), load(np.ones(2, bool)).tolist()) == ([0, 1], [[1], [2]])


def test_ngrams_are_those_of_scikit_learn():
    texts = [*sample_texts(3), "a", "two  spaces\t\there", "🙂 中文 \0", "🙂😀🙃😉😊é"]
    hasher = HashingVectorizer(
        analyzer="char",
        ngram_range=(1, 4),
        lowercase=False,
        n_features=2048,
        norm=None,
        dtype=np.float32,
    )
    sums = hasher.transform(f" {text} " for text in texts).toarray()
    np.testing.assert_array_equal(
        NgramVectors(texts).read(), np.sign(sums) * np.log1p(np.abs(sums))
    )
