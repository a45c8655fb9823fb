from harness.programs import wait_for
from tests.support.server import bearer


def set_retention(key, hours):
    path = "/v1/account/transcripts/retention"
    return key.server.http.put(path, json={"hours": hours}, headers=bearer(key.secret))


def opt_in(tenant, hours=24):
    """Turns the tenant's transcripts on, and returns a key that may read them."""
    reader = tenant.with_new_key(transcript_access=True)
    set_retention(reader, hours).raise_for_status()
    return reader


def transcript_of(reader, request_id):
    """Waits until it is stored, and reads it once."""

    def found():
        response = reader.get(f"/account/requests/{request_id}/transcript")
        return response.status_code != 404 and response.raise_for_status().json()

    return wait_for(found)
