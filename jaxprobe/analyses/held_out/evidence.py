"""What either test finds for one feature."""

from typing import NamedTuple

ALPHA = 0.05


class Effect(NamedTuple):
    """The correlation of held-out scores and labels, with the confounds taken out of both."""

    value: float
    # A 95% interval that holds for all layers at once.
    low: float
    high: float
    # A true effect of this size would be significant four times in five.
    detectable: float


class Evidence(NamedTuple):
    # The index of the layer with the best evidence. The rest is about that layer.
    layer: int
    # Both allow for the choice of layer, and the second for the other features too.
    p: float
    adjusted_p: float
    # The share of the gap between the classes' scores that remains in the contrasts.
    retained: float
    retains_enough: bool
    effect: Effect | None = None
