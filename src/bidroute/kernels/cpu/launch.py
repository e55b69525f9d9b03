"""Compiles a step at its first call, and runs it."""

import functools
import inspect
from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import numba
from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, register_jitable

from bidroute.kernels.cpu import threads
from bidroute.kernels.cpu.cache import cached
from bidroute.kernels.cpu.vectors import Address, count_up, pointer, read_count

CHECKED = bool(numba.config.BOUNDSCHECK)
# Nothing here allocates or divides by zero, so Numba need not count references or check.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
# The threads share some memory: three counters, and then a `Crew` and the step's arguments.
_JOINED, _TAKEN, _FINISHED, _ARGUMENTS = 0, 8, 16, 24

_linked: list[Callable[[], Any]] = []


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Let a step call `function`."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """The same, with a copy in each caller, from which constant arguments prune the branches."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def linked[Function: Callable[..., Any]](function: Function) -> Function:
    """The same, for a long function that returns None. Numba would compile it into every caller."""
    symbol, arguments = f"bidroute_{function.__name__}", _argument_types(function)

    @functools.cache
    def load() -> Any:
        build = functools.partial(numba.njit, no_cpython_wrapper=True, no_cfunc_wrapper=True)
        (result,) = _cached(build, function, function.__name__, arguments).overloads.values()
        address = result.library.get_pointer_to_function(result.fndesc.mangled_name)
        binding.add_symbol(symbol, address)
        return result

    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        kind = convention.get_function_type(types.void, arguments)
        callee = cgutils.get_or_insert_function(builder.module, kind, symbol)
        status, result = convention.call_function(builder, callee, types.void, arguments, values)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    template = type(
        "Template", (ConcreteTemplate,), {"key": function, "cases": [types.void(*arguments)]}
    )
    infer_global(function, types.Function(template))
    lower_builtin(function, *arguments)(call)
    _linked.append(load)
    return function


class Crew(NamedTuple):
    """The threads that run a step. Each takes shares until none is left."""

    threads: int
    shares: int  # of each phase
    scratch: Address = 0
    scratch_bytes: int = 0  # for each thread
    phases: int = 1
    first_phase: int = 0


ALONE = Crew(1, 1)


class Share(NamedTuple):
    number: int
    total: int
    scratch: Address
    phase: int


@inlined
def own_part(share: Share, count: int) -> tuple[int, int]:
    """The span of so many things that is this share's."""
    return count * share.number // share.total, count * (share.number + 1) // share.total


class Step:
    """A function `(share, ...)` that does one share of some work, independently of the others.

    Its arguments are annotated as integers or as named tuples of them. The work may have phases. A
    share starts once those of all earlier phases are done, and its thread spins until then.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        # Numba's cache knows a worker by this function's pickle. That is the same in every process
        # only if pickle can find the function by its name.
        function.__qualname__ += ".function"
        self.function = inlined(function)

    def __call__(self, crew: Crew, *arguments: Any) -> None:
        """Run every share, and wait for them."""
        numbers = [0, 0, 0, *crew]
        _flatten(arguments, numbers)
        memory = array("q", numbers)
        threads.run(self._worker.address, memory.buffer_info()[0], crew.threads)
        if memory[_FINISHED // 8] != crew.shares * crew.phases:  # Numba has printed the exception.
            raise RuntimeError(f"The CPU kernel failed in its step {self.function.__name__}")

    @functools.cached_property
    def _worker(self) -> Any:
        function = self.function

        def worker(memory: Address) -> None:
            crew, arguments = _read_arguments(function, memory + _ARGUMENTS)
            thread = count_up(memory + _JOINED)
            scratch = crew.scratch + thread * crew.scratch_bytes
            while thread < crew.threads and crew.shares:
                phase, number = divmod(count_up(memory + _TAKEN), crew.shares)
                if phase >= crew.phases:
                    break
                while read_count(memory + _FINISHED) < phase * crew.shares:
                    pass
                function(Share(number, crew.shares, scratch, crew.first_phase + phase), *arguments)
                count_up(memory + _FINISHED)

        for load in reversed(_linked):  # Callees stand below their callers.
            load()
        return _cached(numba.cfunc, worker, function.__name__, types.void(pointer))


def _cached(build: Any, function: Any, name: str, signature: Any) -> Any:
    return cached(lambda cache: build(signature, cache=cache, **_OPTIONS)(function), function, name)


def _flatten(values: Iterable[Any], numbers: list[int]) -> None:
    """In a named tuple, any nested ones come first. So one that starts with a number is flat."""
    for value in values:
        if type(value) is int:
            numbers.append(value)
        elif type(value[0]) is int:
            numbers += value
        else:
            _flatten(value, numbers)


@intrinsic
def _read_arguments(_: Any, function: Any, address: Any) -> Any:
    """Read a crew and the arguments of `function` after its share, which lie flat at `address`."""
    result = types.Tuple([_numba_type(Crew), types.Tuple(_argument_types(function.typing_key)[1:])])

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[1], context.get_value_type(result).as_pointer()))

    return result(function, pointer), emit


def _argument_types(function: Any) -> tuple[Any, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(_numba_type(parameter.annotation) for parameter in parameters)


def _numba_type(annotation: Any) -> Any:
    simple = {int: types.int64, bool: types.boolean, Address: pointer}
    return simple.get(annotation) or types.BaseTuple.from_types(
        _argument_types(annotation), annotation
    )
