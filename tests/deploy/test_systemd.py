import configparser
import tomllib

from tests.support.deployment import DEPLOY, output_of, seconds_to_stop
from tests.support.server import SALTGATE

UNIT = (DEPLOY / "systemd/saltgate.service").read_text()


def test_systemd_has_nothing_to_say_about_the_unit(program, tmp_path):
    (unit := tmp_path / "saltgate.service").write_text(
        UNIT.replace("/opt/saltgate/bin/saltgate", str(SALTGATE))
    )
    # It only warns of a key that it does not know, and also of other units on this machine.
    said = output_of("sh", "-c", '"$@" 2>&1', "sh", program("systemd-analyze"), "verify", "--man=no", unit)
    assert "saltgate.service" not in said


def test_the_unit_fits_its_settings():
    unit = configparser.ConfigParser()
    unit.read_string(UNIT)
    service, settings = unit["Service"], tomllib.loads((DEPLOY / "systemd/saltgate.toml").read_text())
    assert settings["data_dir"] == f"/var/lib/{service['StateDirectory']}"
    assert service["KillMode"] == "mixed"
    assert int(service["TimeoutStopSec"]) > seconds_to_stop(settings["drain_seconds"], len(settings["model"]))
