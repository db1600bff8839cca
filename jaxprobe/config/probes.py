"""How a probe is built and trained."""

from typing import Literal

import pydantic
from pydantic import Field, PositiveInt


class ProbeSettings(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """By default, the typology paper's probe, standardised. Stored ids rely on the defaults."""

    hidden: tuple[PositiveInt, ...] = (100,)
    activation: Literal["relu", "sigmoid", "tanh"] = "relu"
    dropout: float = Field(default=0.5, ge=0, lt=1)
    dropout_before_activation: bool = False
    # Centre and scale each dimension by the training rows.
    standardise: bool = True
    # Find a linear probe with l2 > 0 exactly, instead of training it by the settings below.
    solve: bool = True

    optimizer: Literal["adam", "rmsprop", "sgd"] = "adam"
    learning_rate: float = Field(default=0.001, gt=0)
    # l2 times each parameter is added to its gradient before the optimiser: not AdamW.
    l2: float = Field(default=0.0, ge=0)
    batch_size: PositiveInt = 32

    max_epochs: PositiveInt = 20
    epochs_per_check: PositiveInt = 1
    stop_on: Literal["loss", "accuracy"] = "loss"
    # Training stops at this many checks that fail to beat the best one.
    patience: PositiveInt = 5
    reset_misses: bool = True


class TreeSettings(ProbeSettings, frozen=True):
    """The structural probe of Chi, Hewitt & Manning 2020. `hidden` is its rank."""

    hidden: tuple[PositiveInt, ...] = Field(default=(128,), min_length=1, max_length=1)
    dropout: float = Field(default=0, ge=0, le=0)
    standardise: bool = False
    # In sentences.
    batch_size: PositiveInt = 20
    max_epochs: PositiveInt = 30
    patience: PositiveInt = 4
