"""Names, describes and calls the Python functions that are given as tools."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import anyio
import anyio.to_thread
from pydantic import TypeAdapter, ValidationError

from .errors import InvalidRequest

Function: TypeAlias = Callable[..., Any]
Functions: TypeAlias = Iterable[Function | Mapping[str, Any]] | Mapping[str, Function]


def innermost(tool: Function) -> tuple[Function, set[str]]:
    """Returns the function inside any `functools.partial`s, and the keywords that they bind."""
    bound = set[str]()
    while isinstance(tool, functools.partial):
        bound |= tool.keywords.keys()
        tool = tool.func
    return tool, bound


def name_of(tool: Function) -> str:
    function = innermost(tool)[0]
    return str(getattr(tool, "__name__", None) or getattr(function, "__name__", type(function).__name__))


def positional_only(tool: Function) -> list[str]:
    return [name for name, each in inspect.signature(tool).parameters.items() if each.kind is each.POSITIONAL_ONLY]


def stand_in(tool: Function) -> Any:
    """Returns a function for pydantic to inspect, which has the tool's unbound parameters and returns its arguments."""

    def arguments(**given: Any) -> dict[str, Any]:
        return given

    (function, bound), signature = innermost(tool), inspect.signature(tool)
    left = [parameter for name, parameter in signature.parameters.items() if name not in bound]
    # A model gives every argument by name.
    left = [each.replace(kind=max(each.kind, each.POSITIONAL_OR_KEYWORD)) for each in left]
    vars(arguments)["__signature__"] = signature.replace(parameters=left)
    arguments.__module__ = function.__module__  # where string annotations are resolved
    arguments.__annotations__ = {each.name: each.annotation for each in left if each.annotation is not each.empty}
    return arguments


def bind(tools: Functions, name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
    named = dict(tools) if isinstance(tools, Mapping) else {name_of(tool): tool for tool in tools if callable(tool)}
    if not callable(tool := named.get(name)):
        raise InvalidRequest(f"There is no function named {name!r} among the tools: {', '.join(named) or 'none'}.")
    if taken := arguments.keys() & innermost(tool)[1]:
        raise InvalidRequest(f"The tool {name!r} takes no {min(taken)!r}.")
    try:
        valid = TypeAdapter(stand_in(tool)).validate_json(json.dumps(arguments))
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:4])
        raise InvalidRequest(f"The arguments for the tool {name!r} are wrong. {'; '.join(problems)}.") from error
    leading = [valid.pop(each) for each in positional_only(tool)]
    return functools.partial(tool, *leading, **valid)


async def call_async(call: Callable[[], Any]) -> Any:
    if inspect.iscoroutinefunction(call):
        return await call()
    (result,) = await anyio.to_thread.run_sync(lambda: [call()])  # trio refuses a bare coroutine from a thread
    return await result if inspect.isawaitable(result) else result


def call_blocking(call: Callable[[], Any]) -> Any:
    result = call()
    if not inspect.isawaitable(result):
        return result

    async def finish() -> Any:
        return await result

    with ThreadPoolExecutor(1) as thread:  # the calling thread may be running an event loop, as in a notebook
        return thread.submit(anyio.run, finish).result()
