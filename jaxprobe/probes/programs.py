"""Programs that compile on other threads, ahead of their use, and loops that suit the device."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from jaxtyping import Array, Bool

from jaxprobe.system.devices import AXIS, compiler_options, core_count, per_device

Carry = TypeVar("Carry")

_MOST_COMPILERS = 8
_MOST_PROGRAMS_KEPT = 256
_compilers = ThreadPoolExecutor(min(core_count(), _MOST_COMPILERS), "compiler")
_programs: dict[Hashable, Future[Any]] = {}
_lock = threading.Lock()


class Program:
    """`function(*constants, *sharded, *whole)`, which each device runs on its part of `sharded`.

    The arguments here give only shapes and types. Making a program starts to compile it, unless
    this process has done so already, and calling it waits for that.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        constants: tuple[Hashable, ...],
        mesh: jax.sharding.Mesh,
        sharded: tuple[Any, ...],
        whole: tuple[Any, ...] = (),
        *,
        donates_first: bool = False,
        in_float64: bool = False,
    ) -> None:
        def on_devices(*arguments: Any) -> Any:
            def on_device(parts: tuple[Any, ...], *whole: Any) -> Any:
                return function(*constants, *parts, *whole)

            return per_device(on_device, mesh, arguments[:count], *arguments[count:])

        def build() -> Any:
            platform = mesh.devices[0].platform
            options = compiler_options(platform, is_intricate=True)
            donated = [0] if donates_first else []
            jitted = jax.jit(on_devices, donate_argnums=donated, compiler_options=options)
            with jax.enable_x64(in_float64 and platform != "tpu"):
                return compile_program(jitted, shapes)

        on_devices.__name__, count = function.__name__, len(sharded)
        shapes = (*_shapes(sharded, mesh, jax.P(AXIS)), *_shapes(whole, mesh, jax.P()))
        leaves, structure = jax.tree.flatten(shapes)
        key = (function, constants, structure, *leaves)
        with _lock:
            known = _programs.pop(key, None)
            if known is None or (known.done() and known.exception()):
                known = _compilers.submit(build)
            self._compiled = _programs[key] = known
            if len(_programs) > _MOST_PROGRAMS_KEPT:
                del _programs[next(iter(_programs))]

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled.result()(*arguments)


def compile_program(jitted: Any, shapes: tuple[Any, ...]) -> Any:
    return jitted.lower(*shapes).compile()


def _shapes(tree: Any, mesh: jax.sharding.Mesh, spec: jax.P) -> Any:
    sharding = jax.NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
    )


def runs_on_cpu(mesh: jax.sharding.Mesh) -> bool:
    return bool(mesh.devices[0].platform == "cpu")


def repeat(
    body: Callable[[Carry], Carry],
    carry: Carry,
    goes_on: Callable[[Carry], Bool[Array, ""]],
    fixed_turns: int | None,
) -> Carry:
    """Loops while `goes_on`, or for `fixed_turns`, where `body` must mask the spare turns.

    A GPU's loops are driven by the host, which waits for the device at every turn unless their
    number is known when compiling. On a CPU it is the spare turns that cost.
    """
    if fixed_turns is None:
        return jax.lax.while_loop(goes_on, body, carry)
    if fixed_turns == 1:
        return body(carry)
    return jax.lax.scan(lambda carry, _: (body(carry), None), carry, length=fixed_turns)[0]


def each(function: Callable[..., Any], *batches: Any) -> Any:
    """`jax.vmap`, except for a batch of one, whose loops then need no masks."""
    if len(jax.tree.leaves(batches)[0]) > 1:
        return jax.vmap(function)(*batches)
    alone = function(*jax.tree.map(lambda batch: batch[0], batches))
    return jax.tree.map(lambda array: array[None], alone)


def choose(condition: Bool[Array, ""], if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), if_true, if_false)
