import sys

import click
import pytest

from saltgate.gateway.server.announcements import announce_secrets
from saltgate.gateway.server.first_start import Created


def test_a_terminal_is_shown_the_keys_and_no_file_is_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    created = Created([], [], [], admin_key="first", demo_key="second")
    assert announce_secrets(None, created, tmp_path / "secrets") == created
    assert capsys.readouterr().out.endswith("  Admin key:       first\n  Demo tenant key: second\n")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("capsys")  # so that the output is no terminal
def test_secrets_that_cannot_be_written_stop_the_start_with_the_way_to_new_ones(tmp_path):
    with pytest.raises(click.ClickException, match=r"(?s)cannot write new secrets.*admin-key replace"):
        announce_secrets(None, Created([], [], [], admin_key="new"), tmp_path)
