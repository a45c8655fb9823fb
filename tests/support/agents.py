"""Real coding agents, started by the console's own commands with nothing but their telemetry turned off."""

import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

from saltgate.admin_ui.pages.snippets import agent_snippets
from tests.support.sessions import BEFORE, CONTEXT, FILE

CLIENTS = Path(sys.prefix) / "clients"
PROGRAMS = CLIENTS / "node_modules/.bin"

_QUIET = dict.fromkeys(
    (
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "DO_NOT_TRACK",
        "OPENCODE_DISABLE_AUTOUPDATE",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS",
        "OPENCODE_DISABLE_LSP_DOWNLOAD",
        "OPENCODE_DISABLE_MODELS_FETCH",
        "OPENCODE_DISABLE_SHARE",
    ),
    "1",
)


class Agent:
    """`usage` is what it says that it was billed, by class, and `events` all that it printed."""

    title: str
    arguments: str
    sees_writes = True

    def __init__(self, tenant, model, folder):
        snippets = agent_snippets(tenant.server.url, model, CONTEXT)
        [self._command] = [one.code for one in snippets if one.title == self.title]
        self.usage, self.events = Counter(), []
        self.file = folder / "work" / FILE
        self.file.parent.mkdir()
        self.file.write_text(BEFORE)
        (home := folder / "home").mkdir()
        path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
        self._env = _QUIET | {"PATH": path, "HOME": str(home), "SALTGATE_API_KEY": tenant.secret}

    def ask(self, request):
        """Returns whether it ended well."""
        command = f"{self._command} {self.arguments} {shlex.quote(request)}"
        ended = subprocess.run(
            ["sh", "-c", command],
            cwd=self.file.parent,
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        print(ended.stdout, ended.stderr)
        for line in ended.stdout.splitlines():
            self.events.append(event := json.loads(line))
            self.usage.update(self._usage_in(event))
        return ended.returncode == 0


class Codex(Agent):
    title = "Codex CLI"
    # Its sandbox needs rights that a container lacks, and the commands are the script's own.
    arguments = "-c analytics.enabled=false exec --json --skip-git-repo-check --sandbox=danger-full-access"

    def _usage_in(self, event):
        if not (usage := event.get("usage")):
            return {}
        read, written = usage["cached_input_tokens"], usage["cache_write_input_tokens"]
        uncached = usage["input_tokens"] - read - written
        return {"uncached": uncached, "read": read, "written": written, "output": usage["output_tokens"]}


class ClaudeCode(Agent):
    title = "Claude Code"
    arguments = "--print --verbose --output-format=stream-json --permission-mode=acceptEdits"

    def _usage_in(self, event):
        if not (usage := event["type"] == "result" and event["usage"]):
            return {}
        return {
            "uncached": usage["input_tokens"],
            "read": usage["cache_read_input_tokens"],
            "written": usage["cache_creation_input_tokens"],
            "output": usage["output_tokens"],
        }


class Opencode(Agent):
    title = "opencode"
    sees_writes = False  # it counts them as input
    arguments = "run --format=json --title=Test"  # it does not report the usage of making a title up

    def _usage_in(self, event):
        if not (tokens := event["type"] == "step_finish" and event["part"]["tokens"]):
            return {}
        output = tokens["output"] + tokens["reasoning"]
        return {"uncached": tokens["input"], "read": tokens["cache"]["read"], "output": output}
