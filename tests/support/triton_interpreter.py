"""Spares Triton's interpreter two kinds of work that change no result, and take most of its time."""

from dataclasses import replace

from triton.runtime import interpreter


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
    # It works out whether each sum overflows, but looks at the answer only with `debug`.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
