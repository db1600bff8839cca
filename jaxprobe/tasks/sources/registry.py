"""The sources that a config's `design` can name."""

from jaxprobe.tasks import paired, parallel
from jaxprobe.tasks.held_out import task as held_out
from jaxprobe.tasks.sources import labelled as labelled_sources

SOURCES = {
    "paired": paired.SOURCE,
    "sentence": labelled_sources.FILES,
    "held_out": held_out.SOURCE,
    "treebank": labelled_sources.TREEBANKS,
    "parallel": parallel.SOURCE,
}
