"""The base of the option classes: pydantic, with errors of our own that say what to change."""

import difflib
import reprlib
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import HeadraceError


def option(default: Any, meaning: str, usual: str = "None", **limits: Any) -> Any:
    """The reference and the command line's help both show `meaning`, and `usual` as the default. They are Markdown."""
    return Field(default=default, description=meaning, json_schema_extra={"usual": usual}, **limits)


def described(options: type[BaseModel]) -> dict[str, tuple[str, str]]:
    """Each option's meaning and default."""
    fields: dict[str, Any] = options.model_fields
    return {name: (field.description, field.json_schema_extra["usual"]) for name, field in fields.items()}


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    _error: ClassVar[type[HeadraceError]]
    _other_engines_names: ClassVar[dict[str, str]]

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            problems = dict.fromkeys(self._explain(problem) for problem in error.errors()[:4])
            raise self._error("; ".join(problems)) from None

    @classmethod
    def _explain(cls, problem: Any) -> str:
        message = str(problem["msg"]).removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            return f"{name}={reprlib.repr(problem['input'])}: {message[0].lower()}{message[1:]}"
        nearest = cls._other_engines_names.get(name) or next(
            iter(difflib.get_close_matches(name, cls.model_fields, n=1)), None
        )
        return f"unknown option {name!r}" + (f": did you mean {nearest}?" if nearest else "")


def given_options(options: Options) -> dict[str, Any]:
    """Those that the user set, as they are."""
    return {name: getattr(options, name) for name in options.model_fields_set}
