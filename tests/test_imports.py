"""Imports point only backwards along the flow of data."""

import re

from tests.support import ROOT

FLOW = ["system", "data", "config", "tasks", "building", "encoders", "vectors", "probes"]
FLOW += ["results", "analyses", "runs", "report", "api", "senteval", "benchmark", "cli"]


def test_no_package_imports_a_later_one():
    forwards, backwards = [], 0
    for place, package in enumerate(FLOW):
        for path in (ROOT / "jaxprobe" / package).rglob("*.py"):
            for imported in re.findall(
                r"^ *from jaxprobe\.(\w+)", path.read_text("utf-8"), re.MULTILINE
            ):
                backwards += imported in FLOW[:place]
                if imported in FLOW[place + 1 :]:
                    forwards.append(f"{path.relative_to(ROOT)}: {imported}")
    assert forwards == []
    assert backwards > 100
