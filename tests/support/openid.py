"""An OpenID provider on loopback whose tokens a test can spoil. It checks the client's secret and PKCE."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import ECKey

CLIENT_ID, CLIENT_SECRET = "saltgate", "the-clients-own-words"


def new_key(kid="first"):
    return ECKey.generate_key("P-256", {"kid": kid})


class Issuer(ThreadingHTTPServer):
    """A browser that visits it is signed in with the claims in `person`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key, self.paths = f"http://127.0.0.1:{self.server_port}", new_key(), []
        self.configuration = {"issuer": self.url} | {
            name: f"{self.url}/{name}"
            for name in ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint")
        }
        # Under another name, so that a browser comes back from another site.
        self.front = f"http://localhost:{self.server_port}"
        self.configuration["authorization_endpoint"] = f"{self.front}/authorize"
        self.user_info, self.person = {}, {}

    def authorize(self, url, now, sign=None, **claims):
        """Answers a browser's visit with the state and a code. A claim of `None` is left out."""
        self.asked = dict(parse_qsl(urlsplit(url).query))
        moment = int(now.timestamp())
        usual = {"iss": self.url, "aud": CLIENT_ID, "nonce": self.asked["nonce"], "iat": moment}
        usual |= {"exp": moment + 300, "sub": "ada", "email": "ada@acme.test", "email_verified": True}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        header = {"alg": "ES256", "kid": self.key.kid}
        self.token = sign(header, claims) if sign else jwt.encode(header, claims, self.key)
        return self.asked["state"], "the-code"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        issuer.paths.append(self.path)
        if self.path.startswith("/authorize?"):
            state, code = issuer.authorize(self.path, datetime.now(UTC), **issuer.person)
            back = f"{issuer.asked['redirect_uri']}?{urlencode({'state': state, 'code': code})}"
            self._send(200, "text/html", f'<a href="{escape(back)}">Allow</a>')
            return
        keys = {"keys": [issuer.key.as_dict(private=False)]}
        answers = {"/jwks_uri": keys, "/userinfo_endpoint": issuer.user_info}
        self._answer(200, answers.get(self.path, issuer.configuration))

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        digest, asked = hashlib.sha256(form["code_verifier"].encode()).digest(), self.server.asked
        is_right = (
            base64.urlsafe_b64encode(digest).decode().rstrip("=") == asked["code_challenge"]
            and form["redirect_uri"] == asked["redirect_uri"]
            and base64.b64decode(self.headers["authorization"][6:]).decode() == f"{CLIENT_ID}:{CLIENT_SECRET}"
        )
        self._answer(*(200, {"id_token": self.server.token, "access_token": "a"}) if is_right else (400, {}))

    def _answer(self, status, body):
        self._send(status, "application/json", json.dumps(body))

    def _send(self, status, content_type, text):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_issuer():
    with Issuer() as issuer:
        threading.Thread(target=issuer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield issuer
        finally:
            issuer.shutdown()
