"""Shows the cache's size, and prunes it."""

import math

from absl import flags

from jaxprobe.cli import config_flags
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.memory import format_size, parse_size
from jaxprobe.vectors import cache as location
from jaxprobe.vectors.cache import cache_folder


def define_flags(values: flags.FlagValues) -> None:
    config_flags.define(values, ["cache_dir"])
    flags.DEFINE_string(
        "prune_to",
        None,
        "Remove the least recently used encoders' vectors until the rest fit a size such as 20GB.",
        flag_values=values,
    )
    flags.DEFINE_float(
        "prune_idle_days",
        None,
        "Remove the vectors of encoders that have not been used for this many days.",
        lower_bound=0,
        flag_values=values,
    )
    flags.DEFINE_boolean("dry_run", False, "Only say what would be removed.", flag_values=values)


def execute(values: flags.FlagValues) -> None:
    try:
        most_bytes = math.inf if values.prune_to is None else parse_size(values.prune_to)
    except ValueError as error:
        raise JaxprobeError(f"--prune_to: {error}.") from error
    most_days = math.inf if values.prune_idle_days is None else values.prune_idle_days
    cache = cache_folder(values.cache_dir)
    found = location.entries(cache)
    unwanted = location.surplus(found, most_bytes, most_days)

    print(cache)
    for entry in found:
        fate = ""
        if entry in unwanted:
            fate = " (would be removed)" if values.dry_run else " (removed)"
            if not values.dry_run:
                location.remove(entry)
        print(
            f"{format_size(entry.size):>10}  {entry.label}, idle {entry.idle_days:.0f} days{fate}"
        )
    print(f"{format_size(location.size_of(cache / 'downloads')):>10}  downloads, never pruned")
    print(f"{format_size(location.size_of(cache / 'corpora')):>10}  parsed corpora")
    print(f"{format_size(location.size_of(cache / 'compiled')):>10}  compiled programs")
    print(f"{format_size(location.size_of(cache)):>10}  in all")
