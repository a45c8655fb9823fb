"""An OpenID provider that others wrote: node-oidc-provider, which `make clients` installs."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from harness.programs import free_port
from tests.support.agents import CLIENTS
from tests.support.openid import CLIENT_ID, CLIENT_SECRET


@contextmanager
def running_provider(redirect_uri, **person):
    """Its issuer, which to a browser is another site. Whoever visits it is `person`, by their claims."""
    client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "redirect_uris": [redirect_uri]}
    setup = {"port": free_port(), "client": client, "person": person}
    with subprocess.Popen(
        ["node", "--input-type=module", "--eval", Path(__file__).with_suffix(".mjs").read_text()],
        cwd=CLIENTS,
        env={"PATH": os.environ["PATH"], "SETUP": json.dumps(setup)},
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert b"listening\n" in process.stdout, "the provider did not start"
            yield f"http://localhost:{setup['port']}"
        finally:
            process.kill()
