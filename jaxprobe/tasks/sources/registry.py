"""The sources that a config's `design` can name. analyses/held_out adds its own."""

from jaxprobe.tasks import minimal_pairs, paired, parallel
from jaxprobe.tasks.sources import labelled as labelled_sources

SOURCES = {
    "paired": paired.SOURCE,
    "sentence": labelled_sources.FILES,
    "treebank": labelled_sources.TREEBANKS,
    "parallel": parallel.SOURCE,
    "minimal_pairs": minimal_pairs.SOURCE,
}
