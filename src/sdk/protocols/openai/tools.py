"""The engine knows only functions, so this module offers OpenAI's other tools to it as functions.

A custom tool takes free text, and becomes a function with the one parameter `input`. A tool in a namespace becomes a
function whose name has the namespace in front.
"""

import json
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from ....engine.prompts.intake import map_strings
from ....errors import InvalidRequest
from ..bodies import Json, convert

_MOST_TOOLS = 1024  # as in the engine. Past it, matching a `tool_choice` to the tools would take quadratic time.
_HOSTED = "The only tools here are functions and custom tools, which the client runs."


class ToolName(NamedTuple):
    """This is how the client knows a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def for_engine(self) -> str:
        # Several model families' call syntaxes give the dot a meaning of their own.
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class _Grammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class _Tool(Struct):
    type: Literal["function", "custom", "namespace"]
    name: Annotated[str, Meta(max_length=256)]  # a namespace's name is repeated for each of its tools
    description: str | None = None
    parameters: Any = None
    output_schema: Any = None
    format: Json | None = None
    tools: list[Any] = []
    allowed_callers: list[str] | None = None


class Tools:
    """These are one request's tools: `functions` for the engine, and the names by which the client knows them."""

    def __init__(self) -> None:
        self.functions: list[Any] = []
        self._names: dict[str, ToolName] = {}

    def name_of(self, engine_name: str) -> ToolName:
        return self._names.get(engine_name, ToolName(engine_name))

    def add_chat_tools(self, tools: list[Any]) -> None:
        for number, tool in enumerate(tools):
            match tool:
                case {"type": "custom", "custom": dict(custom)}:
                    self._add(custom | {"type": "custom"}, f"tools[{number}].custom")
                case {"type": "custom"}:  # LangChain sends the form that the Responses API has
                    self._add(tool, f"tools[{number}]")
                case {"type": str(kind)} if kind != "function":
                    raise InvalidRequest(f"tools[{number}] has the type {kind[:80]!r}. {_HOSTED}")
                case _:
                    self.functions.append(tool)

    def add_response_tools(self, tools: list[Any], path: str, namespace: _Tool | None = None) -> None:
        for number, tool in enumerate(tools):
            self._add(tool, f"{path}[{number}]", namespace)

    def _add(self, given: Any, path: str, namespace: _Tool | None = None) -> None:
        tool = convert(given, _Tool, path, advice={"type": _HOSTED})
        if tool.type == "namespace":
            if namespace:
                raise InvalidRequest(f"{path} is a namespace inside a namespace.")
            return self.add_response_tools(tool.tools, f"{path}.tools", tool)
        if tool.allowed_callers and "direct" not in tool.allowed_callers:
            raise InvalidRequest(f'{path}.allowed_callers must have "direct", since this server runs no programs.')
        if len(self.functions) >= _MOST_TOOLS:
            raise InvalidRequest(f"There may be at most {_MOST_TOOLS:,} tools.")
        name = ToolName(tool.name, namespace.name if namespace else None, tool.type == "custom")
        notes = [tool.description]
        if namespace and namespace.description and given is namespace.tools[0]:  # the model reads it once
            notes.insert(0, f"The {namespace.name} tools: {namespace.description}")
        if tool.output_schema:
            notes.append(f"Its output has this JSON Schema: {json.dumps(map_strings(tool.output_schema, str))}")
        function = {
            "name": name.for_engine,
            "description": "\n\n".join(filter(None, notes)) or tool.description,
            "parameters": _custom_parameters(tool, path) if name.is_custom else tool.parameters,
        }
        self.functions.append({key: value for key, value in function.items() if value is not None})
        self._names[name.for_engine] = name

    def choice(self, choice: Any) -> Any:
        """Translates the `tool_choice` of either API. The engine refuses whatever this doesn't recognize."""
        match choice:
            case {"type": "allowed_tools", "tools": list()}:
                return self.choice({"allowed_tools": choice})
            case {"allowed_tools": {"tools": list(listed)} as allowed}:
                if len(listed) > _MOST_TOOLS:
                    raise InvalidRequest(f"tool_choice may list at most {_MOST_TOOLS:,} tools.")
                chosen = [each for entry in listed for each in self._chosen(entry)]
                return {"allowed_tools": {"mode": allowed.get("mode"), "tools": chosen}}
            case {"type": str()}:
                chosen = self._chosen(choice)
                return chosen[0] if len(chosen) == 1 else {"allowed_tools": {"mode": "required", "tools": chosen}}
        return choice

    def _chosen(self, entry: Any) -> list[Any]:
        match entry:
            case {"type": "namespace", "name": str(name)}:
                return [{"name": key} for key, tool in self._names.items() if tool.namespace == name]
            case {"type": "custom", "custom": {"name": str(name)}}:
                return [{"name": name}]
            case {"type": "function" | "custom", "name": str(name)}:
                wanted = ToolName(name, entry.get("namespace")).for_engine
                if wanted not in self._names:  # the Agents SDK names a tool in a namespace with a dot
                    for key, tool in self._names.items():
                        if wanted in (tool.name, f"{tool.namespace}.{tool.name}"):
                            return [{"name": key}]
                return [{"name": wanted}]
            case {"type": str(kind)} if kind not in ("function", "allowed_tools"):
                raise InvalidRequest(f"tool_choice has the type {kind[:80]!r}. {_HOSTED}")
        return [entry]


def _custom_parameters(tool: _Tool, path: str) -> Json:
    """A regex is enforced. A Lark grammar can't be enforced inside a JSON string, so it is only shown to the model."""
    text: Json = {"type": "string"}
    if tool.format and tool.format.get("type") != "text":
        grammar = convert(tool.format.get("grammar", tool.format), _Grammar, f"{path}.format")
        if grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        else:
            text["description"] = f"It must follow this Lark grammar:\n{grammar.definition}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def past_call(call_id: Any, tool: ToolName, given: Any) -> Json:
    """Returns a call for an assistant's message. `given` is a function's arguments, or a custom tool's input."""
    arguments = {"input": given} if tool.is_custom else given
    return {"id": call_id, "function": {"name": tool.for_engine, "arguments": arguments}}
