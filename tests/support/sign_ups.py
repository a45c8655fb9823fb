import io
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from saltgate.billing.core.ids import new_id
from saltgate.billing.sign_up.schemas import SignUp
from saltgate.billing.sign_up.tables import sign_ups
from saltgate.gateway.store import run_job


def image_file(size=(64, 32), kind="PNG", **options):
    from PIL import Image

    Image.new("RGB", size, "teal").save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def waiting_applicant(server, name="Applicant"):
    """Put straight into the database, since most servers of the tests send no mail."""

    async def add(tx):
        email, until = f"{uuid.uuid4().hex[:8]}@example.com", tx.now + timedelta(1)
        row = SignUp(new_id("signup", tx.now), email, "waiting", tx.now, until, name, None, name)
        await tx.add(sign_ups, row, mailbox_hash=email.encode())
        return row.id

    options = dict(zip(server.store_options[::2], server.store_options[1::2], strict=True))
    url = options.get("--database-url") or f"sqlite:///{options['--data-dir']}/saltgate.db"
    with ThreadPoolExecutor(1) as thread:  # Playwright keeps an event loop running in this one
        return thread.submit(run_job, url, add, "test").result()
