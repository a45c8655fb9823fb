"""Spares Triton's interpreter work that changes no result, and takes most of its time."""

from dataclasses import replace

from triton.language import core
from triton.runtime import interpreter

_get_np_dtype, _new_tensor = interpreter._get_np_dtype, core.tensor.__init__
_NUMPY_TYPES, _FIELDS_BY_SHAPE = {}, {}


def _known_numpy_type(kind):
    """The interpreter builds a table of all types for each answer."""
    if kind.scalar.name not in _NUMPY_TYPES:
        _NUMPY_TYPES[kind.scalar.name] = _get_np_dtype(kind)
    return _NUMPY_TYPES[kind.scalar.name]


def _tensor_of_known_shape(tensor, handle, kind):
    """Each operation's result would wrap the numbers of its shape anew."""
    shape = tuple(kind.shape) if kind.is_block() else ()
    if shape not in _FIELDS_BY_SHAPE:
        _new_tensor(tensor, handle, kind)
        _FIELDS_BY_SHAPE[shape] = vars(tensor).copy()
    vars(tensor).update(_FIELDS_BY_SHAPE[shape], handle=handle, type=kind, dtype=kind.scalar)


def speed_up(monkeypatch):
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_for = set()

    def patch_once_a_launch(function):
        """The interpreter asks for this again at each call of a device function."""
        if (package := function.__module__.partition(".")[0]) not in patched_for:
            patched_for.add(package)
            return patch_language(function)
        return None

    def launch_unpatched(*arguments, **named):
        patched_for.clear()
        return launch(*arguments, **named)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once_a_launch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)
    monkeypatch.setattr(interpreter, "_get_np_dtype", _known_numpy_type)
    monkeypatch.setattr(core.tensor, "__init__", _tensor_of_known_shape)
    # It works out whether each sum overflows, but looks at the answer only with `debug`.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
