"""Spares Triton's interpreter work that changes no result, and takes most of its time."""

from dataclasses import replace

from triton.runtime import interpreter

_get_np_dtype = interpreter._get_np_dtype
_NUMPY_TYPES = {}


def _known_numpy_type(kind):
    """The interpreter builds a table of all types for each answer."""
    if kind.scalar.name not in _NUMPY_TYPES:
        _NUMPY_TYPES[kind.scalar.name] = _get_np_dtype(kind)
    return _NUMPY_TYPES[kind.scalar.name]


def speed_up(monkeypatch):
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_for = set()

    def patch_once_a_launch(function):
        """The interpreter asks for this again at each call of a device function."""
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            return patch_language(function)
        return None

    def launch_unpatched(*arguments, **named):
        patched_for.clear()
        return launch(*arguments, **named)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once_a_launch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)
    monkeypatch.setattr(interpreter, "_get_np_dtype", _known_numpy_type)
    # It works out whether each sum overflows, but looks at the answer only with `debug`.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
