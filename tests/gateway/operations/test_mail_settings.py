import pytest

from tests.support.commands import said
from tests.support.mail import PUBLIC_URL, link_in

PUBLIC = f"--public-url {PUBLIC_URL}"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--smtp-url smtp://me:hunter2@127.0.0.1:25", "needs --public-url"),
        (f"{PUBLIC} --smtp-url http://me:hunter2@127.0.0.1:25", "must be smtp://"),
        (f"{PUBLIC} --smtp-url smtp://me:hunter2/x@127.0.0.1:25", "%2F"),
        (f"{PUBLIC} --smtp-url smtp://127.0.0.1:25 --mail-from nobody", "--mail-from must be"),
        (f"{PUBLIC} --mail-from a@example.com", "needs --smtp-url"),
        (f"{PUBLIC}/console", "no path"),
    ],
    ids=range(6),
)
def test_bad_settings_are_refused_without_the_password(run, flags, cause):
    result = run(f"serve {flags}")
    assert (result.exit_code, cause in result.stderr, "hunter2" in result.output) == (2, True, False)


def test_the_command_and_the_doctor_try_the_server_of_the_settings(run, mailbox, tmp_path):
    settings = f'model = ["none"]\npublic_url = "{PUBLIC_URL}/"\nsmtp_url = "{mailbox.url}"\n'
    (tmp_path / "saltgate.toml").write_text(settings)
    assert "has taken a mail" in said(run("mail test me@example.com"))
    [message] = mailbox.messages
    assert (message["from"], link_in(message)) == (
        "Saltgate <noreply@llm.example.com>",
        f"{PUBLIC_URL}/console",
    )
    mailbox.answers.append("554 Not today")
    assert "answered 554 Not today" in said(run("mail test me@example.com"), 1)
    assert f"{mailbox.url} answers" in run("doctor --port 0").output
    refused = run("doctor --port 0", SALTGATE_SMTP_URL=mailbox.url.replace("//", "//me:hunter2@"))
    assert ("check --smtp-url" in refused.output, "hunter2" in refused.output) == (True, False)
