"""How options are declared, and their base class: a pydantic model whose errors say what to change."""

import difflib
import reprlib
import typing
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .effects import Effects
from .errors import HeadraceError


@dataclass(frozen=True)
class Declaration:
    """What a field says about its option, beyond the type, the default and the limits. See `option`."""

    effects: Effects
    meaning: str
    shown_default: str
    neutral: float | None
    from_file: bool
    not_in_commands: tuple[str, ...]


def option(
    default: Any,
    effects: Effects,
    meaning: str,
    shown_default: str = "None",
    *,
    neutral: float | None = None,
    from_file: bool = False,
    not_in_commands: tuple[str, ...] = (),
    **limits: Any,
) -> Any:
    """Declares an option. Code that treats some options differently asks `declarations`, and keeps no list of names.

    `meaning` and `shown_default` are Markdown, for docs/reference.md and the command line's help. An option with a
    `neutral` value takes its default from the model's generation_config.json, and that value if the file has none.

    The option's type decides the form of its command-line flag. With `from_file`, the flag also takes the name of a
    file that holds the text. The commands in `not_in_commands` lack the flag.
    """
    field = Field(default=default, description=meaning, **limits)
    field.metadata.append(Declaration(effects, meaning, shown_default, neutral, from_file, not_in_commands))
    return field


def declarations(options: type[BaseModel]) -> dict[str, Declaration]:
    fields = options.model_fields.items()
    return {name: each for name, field in fields for each in field.metadata if isinstance(each, Declaration)}


def is_free_form(annotation: Any) -> bool:
    """Whether the type contains `Any`. pydantic neither checks nor copies such a value."""
    return annotation is Any or any(map(is_free_form, typing.get_args(annotation)))


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    _error: ClassVar[type[HeadraceError]]
    _other_engines_names: ClassVar[dict[str, str]]  # what to suggest for a name from vLLM or transformers

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            problems = dict.fromkeys(self._explain(problem) for problem in error.errors()[:4])
            raise self._error("; ".join(problems)) from None

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        undeclared = cls.model_fields.keys() - declarations(cls).keys()
        if undeclared and Options in cls.__bases__:  # an application's own subclass may add plain fields
            raise TypeError(f"Declare {cls.__name__}.{min(undeclared)} with option(), which says what it affects.")

    @classmethod
    def _explain(cls, problem: Any) -> str:
        message = str(problem["msg"]).removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            return f"{name}={reprlib.repr(problem['input'])}: {message[0].lower()}{message[1:]}"
        nearest = cls.own_name_for(name) or nearest_name(name, cls.model_fields)
        return f"unknown option {name!r}" + (f": did you mean {nearest}?" if nearest else "")

    @classmethod
    def own_name_for(cls, name: str) -> str | None:
        """Returns what to use in place of another engine's option."""
        return cls._other_engines_names.get(name)


def nearest_name(name: str, known: Collection[str]) -> str | None:
    """A close misspelling comes first, and then a name that only lacks some words, as `dtype` does of `torch_dtype`."""
    words = set(name.split("_"))
    shorter = sorted((each for each in known if words >= set(each.split("_"))), key=len, reverse=True)
    misspelled, alike = (difflib.get_close_matches(name, known, n=1, cutoff=cutoff) for cutoff in (0.85, 0.6))
    return next(iter(misspelled + shorter + alike), None)


def given_options(options: Options) -> dict[str, Any]:
    """Returns the options that the caller set, with their values uncopied."""
    return {name: getattr(options, name) for name in options.model_fields_set}
