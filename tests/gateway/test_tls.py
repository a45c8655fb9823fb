import subprocess

import pytest

from saltgate.gateway.server.tls import Tls


def made(folder, algorithm):
    folder.mkdir()
    tls = Tls(folder / "cert.pem", folder / "key.pem")
    command = f"openssl req -x509 -nodes -subj /CN=test -newkey {algorithm}".split()
    subprocess.run([*command, "-keyout", tls.key, "-out", tls.certificate], check=True, capture_output=True)
    return tls


def test_files_that_a_worker_would_crash_on_are_refused_by_name(tmp_path):
    good, other = made(tmp_path / "a", "ec -pkeyopt ec_paramgen_curve:P-256"), made(tmp_path / "b", "ed25519")
    (both := tmp_path / "both.pem").write_bytes(good.key.read_bytes() + good.certificate.read_bytes())
    (marked := tmp_path / "marked.pem").write_text(good.certificate.read_text(), "utf-8-sig")
    for tls in (good, other, Tls(both, both)):
        tls.check()
    for tls, cause in (
        (Tls(marked, good.key), "marked.pem.*byte order mark"),
        (Tls(good.certificate, good.certificate), "cert.pem has no private key"),
        (Tls(good.certificate, other.key), "is not the key of"),
        (made(tmp_path / "c", "ec -pkeyopt ec_paramgen_curve:P-521"), "must be a key of RSA"),
    ):
        with pytest.raises(OSError, match=cause):
            tls.check()
