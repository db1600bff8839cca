"""Reading and editing a transformers model between and within its blocks.

Hundreds of architectures name their modules in as many ways. So blocks and sites are found by what
they compute on a trial text, and those that do not check out are not offered.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jaxprobe.encoders.base import Site
from jaxprobe.encoders.edits import FIRING, STREAM

Change = Callable[[torch.Tensor], torch.Tensor]


class Anatomy(NamedTuple):
    # The name of the list of blocks, each of which takes the stream and gives it back.
    blocks: str | None = None
    # By site: a module within each block, and whether the site is its input or its output.
    sites: Mapping[Site, tuple[str, bool]] = {}
    # Whether transformers' `hidden_states` begin after the first block, as Mamba's do.
    is_shifted: bool = False
    # Whether a block's earlier output may stand in for running it.
    replays: bool = False


class _Call(NamedTuple):
    name: str
    module: torch.nn.Module
    # Each is a tensor, or None if the module has none.
    input: Any
    output: Any


def states_in(value: Any) -> Any:
    """The first tensor of a module's arguments or outputs."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return next((part for part in value if isinstance(part, torch.Tensor)), None)
    return value if isinstance(value, torch.Tensor) else None


def with_states(value: Any, states: torch.Tensor) -> Any:
    """`value` with these in place of its first tensor."""
    old = states_in(value)
    if isinstance(value, dict):  # transformers' outputs are, and must keep their type
        value = copy.copy(value)
        value[next(key for key, part in value.items() if part is old)] = states
        return value
    if isinstance(value, tuple | list):
        return type(value)(states if part is old else part for part in value)
    return states


@contextlib.contextmanager
def hooked(
    blocks: Sequence[torch.nn.Module],
    sites: Mapping[Site, tuple[str, bool]],
    changes: Mapping[int, Change],
    replayed: Sequence[Any] = (),
) -> Iterator[tuple[dict[tuple[int, Site], torch.Tensor], list[Any]]]:
    """Changes the stream at some layers. Yields the states as they come, and each block's output.

    The first blocks are not run if their outputs are given as `replayed`.
    """
    states: dict[tuple[int, Site], torch.Tensor] = {}
    outputs: list[Any] = []

    def pass_on(layer: int, value: Any) -> Any:
        stream = states_in(value)
        states[layer, STREAM] = changes[layer](stream) if layer in changes else stream
        return with_states(value, states[layer, STREAM]) if layer in changes else value

    def before(layer: int, _: Any, arguments: Any, keywords: Any) -> Any:
        if states_in(arguments) is None:
            return arguments, pass_on(layer, keywords)
        return pass_on(layer, arguments), keywords

    def after(layer: int, _: Any, __: Any, output: Any) -> Any:
        outputs.append(output)
        return pass_on(layer, output) if layer == len(blocks) else None

    def record(layer: int, site: Site, _: Any, arguments: Any, output: Any) -> None:
        found = states_in(arguments if sites[site][1] else output)
        found = found.reshape(*states[0, STREAM].shape[:2], -1)
        # A copy, because some models then add to it in place.
        states[layer, site] = (found > 0).float() if site == FIRING else found.clone()

    with contextlib.ExitStack() as stack:
        for layer, block in enumerate(blocks, 1):
            hook: Any = functools.partial(before, layer - 1)
            stack.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(functools.partial(after, layer)))
            for site, (name, _) in sites.items():
                hook = functools.partial(record, layer, site)
                stack.enter_context(block.get_submodule(name).register_forward_hook(hook))
        for block, output in zip(blocks, replayed, strict=False):
            block.forward = functools.partial(lambda saved, *_, **__: saved, output)
            stack.callback(delattr, block, "forward")
        yield states, outputs


def examine_model(model: torch.nn.Module, run: Callable[[], Any]) -> Anatomy:
    """`run` gives the model's output for a trial text, with its `hidden_states`."""
    calls: list[_Call] = []

    def record(name: str, module: Any, arguments: Any, keywords: Any, output: Any) -> None:
        tensors = states_in([*arguments, *keywords.values()]), states_in(output)
        calls.append(_Call(name, module, *(None if t is None else t.clone() for t in tensors)))

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            hook = functools.partial(record, name)
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        layers = run().hidden_states
    for name, blocks in model.named_modules():
        if not isinstance(blocks, torch.nn.ModuleList):
            continue
        own = [call for call in calls if call.name.rpartition(".")[0] == name]
        if len(own) != len(blocks) or not own or len(layers) - len(own) not in (0, 1):
            continue
        is_shifted = _equal(own[0].output, layers[0]) and not _equal(own[0].input, layers[0])
        is_shifted = (
            is_shifted and own[0].input is not None and own[0].input.shape == layers[0].shape
        )
        is_chain = len(own) < len(layers) and all(
            _equal(call.input, layer) for call, layer in zip(own, layers, strict=False)
        )
        if is_shifted or (is_chain and (len(own) == 1 or _equal(own[-2].output, own[-1].input))):
            found = [_find_sites(call, calls) for call in own]
            sites = found[0] if all(other == found[0] for other in found) else {}
            return Anatomy(name, sites, is_shifted, _replays(list(blocks), run))
    return Anatomy()


def _replays(blocks: list[torch.nn.Module], run: Callable[[], Any]) -> bool:
    """Not so where a block leaves more than its output to later ones, such as shared keys."""
    with hooked(blocks, {}, {}) as (plain, outputs):
        run()
    with contextlib.suppress(Exception), hooked(blocks, {}, {}, outputs[:-1]) as (replayed, _):
        run()
        return _equal(plain[len(blocks), STREAM], replayed[len(blocks), STREAM])
    return False


def _find_sites(block: _Call, calls: list[_Call]) -> dict[Site, tuple[str, bool]]:
    """Those of a block with attention and then one feed-forward, whose outputs are added as is."""
    assert block.input is not None
    width, prefix = block.input.shape[-1], f"{block.name}."
    leaves = [
        call._replace(name=call.name.removeprefix(prefix))
        for call in calls
        if call.name.startswith(prefix) and not list(call.module.children())
    ]
    leaves = [call for call in leaves if call.input is not None and call.output is not None]
    leaves = [call for call in leaves if call.input.is_floating_point()]  # not a table of biases
    denses = [
        n
        for n, call in enumerate(leaves)
        if getattr(call.module, "weight", torch.ones(())).ndim == 2
    ]
    returning = [n for n in denses if leaves[n].output.shape[-1] == width]
    if len(returning) < 2 or returning[-1] != denses[-1]:
        return {}
    mixing, contract = returning[-2:]
    expanding = [n for n in denses if mixing < n < contract]
    if not expanding:
        return {}
    # Some blocks norm what they add, so the modules after each dense layer are tried too.
    for attention, mlp in itertools.product(leaves[mixing : expanding[0]], leaves[contract:]):
        sums = [call.input for call in leaves]
        is_pre_norm = _adds_up(block.output, block.input, attention.output, mlp.output)
        is_post_norm = any(
            _adds_up(total, block.input, attention.output) for total in sums
        ) and any(_adds_up(total, leaves[expanding[0]].input, mlp.output) for total in sums)
        if is_pre_norm or is_post_norm:
            break
    else:
        return {}
    sites: dict[Site, tuple[str, bool]] = {
        "attention": (attention.name, False),
        "mlp": (mlp.name, False),
        "neurons": (leaves[contract].name, True),
    }
    inner = leaves[contract].input.shape
    if [leaves[n].output.shape for n in expanding] == [inner]:  # there is no gate
        sites[FIRING] = sites["neurons"]
    for call in leaves[expanding[0] : contract]:
        is_plain = not (isinstance(call.module, torch.nn.Dropout) or list(call.module.parameters()))
        if is_plain and call.input.shape == call.output.shape == inner:
            sites.setdefault(FIRING, (call.name, False))
    return sites


def _equal(first: Any, second: Any) -> bool:
    return first is not None and first.shape == second.shape and bool((first == second).all())


def _adds_up(total: Any, *parts: Any) -> bool:
    if any(part.numel() != total.numel() for part in parts):
        return False
    parts = tuple(part.flatten().double() for part in parts)
    rounding = 4 * torch.finfo(total.dtype).eps * max(part.abs().max() for part in parts)
    return bool((total.flatten() - sum(parts)).abs().max() <= rounding)
