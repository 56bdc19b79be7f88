"""Wrapping other libraries' functions, once each, and beside anyone else's wrappers."""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import getattr_static
from types import ModuleType
from typing import Any

_MARK = "_treeship_a2a_wrapper"

#: Takes a function, and returns what stands in for it.
Wrap = Callable[[Any], Any]


def patch(holder: Any, name: str, wrap: Wrap) -> bool:
    """Wrap a class's or module's function, and say whether there is one by that name."""
    found = getattr_static(holder, name, None)
    # Another's wrapper, as OpenTelemetry's, may work only when it is got through its class.
    original = found.__func__ if isinstance(found, classmethod) else getattr(holder, name, None)
    if original is not None and not hasattr(original, _MARK):
        wrapper: Any = wraps(original)(wrap(original))
        setattr(wrapper, _MARK, True)
        setattr(holder, name, classmethod(wrapper) if isinstance(found, classmethod) else wrapper)
    return original is not None


def patch_everywhere(module: ModuleType, name: str, wrap: Wrap) -> None:
    """Also in the modules that have imported the function, under any name."""
    original = getattr(module, name, None)
    if patch(module, name, wrap):
        for each in sys.modules.copy().values():
            for alias, value in vars(each).copy().items() if type(each) is ModuleType else ():
                if value is original:
                    setattr(each, alias, getattr(module, name))


def for_each_subclass(base: Any, action: Callable[[type], object]) -> None:
    """Do `action` to every subclass of `base`, present or to come, parents first."""

    def on_subclass(cls: type, /, **keywords: Any) -> None:
        super(base, cls).__init_subclass__(**keywords)
        action(cls)

    base.__init_subclass__ = classmethod(on_subclass)
    pending = base.__subclasses__()
    while pending:
        action(cls := pending.pop(0))
        pending += cls.__subclasses__()
