"""Context managers that also decorate functions, generators and coroutines."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, cast

from torch.compiler import is_dynamo_compiling

from torchprobe.common.torch_private import compile_as_nullcontext, transparent_wrapper

Manager = AbstractContextManager[Any]


class Block:
    """A subclass defines a re-entrant `__enter__` and `__exit__`, each marked `never_compiled`.

    `nullcontext` is the only context manager that leaves a compiled graph exactly as it was. So a block's factory
    function returns one while Dynamo traces, and Dynamo is told to take a block that was made earlier for one.
    """

    __slots__ = ()

    def __new__(cls, *_: Any) -> Any:
        compile_as_nullcontext(cast(Any, cls))
        return object.__new__(cls)

    def __enter__(self) -> Any:
        raise NotImplementedError

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        raise NotImplementedError

    holds_only_stretches = False
    """Around a generator it holds each stretch between two yields, and not the generator's whole life."""

    def across_awaits(self) -> Manager:
        """The form of this block that other tasks may run inside."""
        return self

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        if isinstance(function, staticmethod | classmethod):
            return cast(Function, type(function)(self(function.__func__)))
        if inspect.isgeneratorfunction(function):
            wrap = _wrap_generator
        elif inspect.iscoroutinefunction(function):
            wrap = _wrap_coroutine
        elif inspect.isasyncgenfunction(function):
            wrap = _wrap_async_generator
        else:
            wrap = _wrap_function
        return cast(Function, functools.wraps(function)(transparent_wrapper(wrap(self, function))))


def _wrap_function(block: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        with block:
            return function(*args, **kwargs)

    return wrapper


def _wrap_coroutine(block: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with block.across_awaits():
            return await function(*args, **kwargs)

    return wrapper


class _Stretches:
    """Runs each stretch of a generator inside a block.

    `close` is the generator's own, so that no Python of ours runs in the finalizer of one that is dropped.
    """

    def __init__(self, block: Block, inner: Generator[Any, Any, Any]) -> None:
        self._block, self._inner, self.close = block, inner, inner.close

    def __iter__(self) -> Any:
        return self

    @transparent_wrapper
    def send(self, value: Any = None) -> Any:
        with self._block:
            return self._inner.send(value)

    __next__ = send

    @transparent_wrapper
    def throw(self, *error: Any) -> Any:
        with self._block:
            return self._inner.throw(*error)


def _wrap_generator(block: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if is_dynamo_compiling():
            return (yield from function(*args, **kwargs))
        if block.holds_only_stretches:
            return (yield from _Stretches(block, function(*args, **kwargs)))
        with block:
            return (yield from function(*args, **kwargs))

    return wrapper


def _wrap_async_generator(block: Block, function: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resume, sent = inner.asend, None
        while True:
            try:
                with block.across_awaits():
                    item = [await resume(sent)]
            except StopAsyncIteration:
                return
            try:
                resume, sent = inner.asend, (yield item.pop())
            except BaseException as error:
                resume, sent = inner.athrow, error

    return wrapper
