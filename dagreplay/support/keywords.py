"""Lets a function take groups of options as objects, while its callers and `help` see one keyword for each option."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import attrs

from graphcore.declaring import declarations

_Result = TypeVar("_Result")


def option_groups(function: Callable[..., Any]) -> dict[str, type]:
    """The keyword-only parameters whose type is a class of declared options, or is annotated with one.

    One of the second kind, `Annotated[Mapping[str, Any], Options]`, gets only the keywords that the caller gave.
    """
    return {
        name: group
        for name, parameter in inspect.signature(function).parameters.items()
        for group in getattr(parameter.annotation, "__metadata__", [parameter.annotation])
        if parameter.kind is parameter.KEYWORD_ONLY and attrs.has(group)
    }


def keyword_parameter(field: "attrs.Attribute[Any]") -> inspect.Parameter:
    default = inspect.Parameter.empty if field.default is attrs.NOTHING else field.default
    return inspect.Parameter(field.alias, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=field.type)


def with_keywords(function: Callable[..., _Result]) -> Callable[..., _Result]:
    groups, own = option_groups(function), inspect.signature(function)
    declared = {name: declarations(group) for name, group in groups.items()}
    # Two groups may declare the same option, and then both get it.
    options = {pair[0].alias: pair for pairs in declared.values() for pair in pairs}.values()

    @wraps(function)
    def with_groups(*arguments: Any, **keywords: Any) -> _Result:
        given = {field.alias: keywords.pop(field.alias) for field, _ in options if field.alias in keywords}
        for name, group in groups.items():
            if name in keywords:
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
            own_keywords = {field.alias: given[field.alias] for field, _ in declared[name] if field.alias in given}
            checked = group(**own_keywords)
            keywords[name] = checked if own.parameters[name].annotation is group else own_keywords
        return function(*arguments, **keywords)

    kept = [parameter for name, parameter in own.parameters.items() if name not in groups]
    signature = own.replace(parameters=[*kept, *(keyword_parameter(field) for field, _ in options)])
    listed = "".join(f"\n{field.alias}\n    {declaration.help}" for field, declaration in options)
    with_groups.__signature__ = signature  # type: ignore[attr-defined]
    with_groups.__doc__ = f"{inspect.getdoc(function)}\n\nOther Parameters\n----------------{listed}"
    return with_groups
