from litestar import Router, get, post
from litestar.params import FromPath, FromQuery, JSONBody

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.mail import operating, service
from saltgate.billing.mail.operating import Addressee
from saltgate.billing.mail.schemas import Mail, MailStatus
from saltgate.gateway.admin.scope import Db, TenantScope
from saltgate.gateway.http.dependencies import InjectedPage


@get("/")
async def list_mails(
    db: Db, page: InjectedPage, tenant_scope: TenantScope, status: FromQuery[MailStatus | None] = None
) -> Page[Mail]:
    """The mails of the last 90 days, and what became of each."""
    return await db.read(service.list_mails, page, tenant_id=tenant_scope, status=status)


@post("/test")
async def send_test_mail(db: Db, data: JSONBody[Addressee]) -> Mail:
    """Queue a test mail."""
    return await db.change(operating.queue_test_mail, data)


@post("/{mail_id:str}/retry", status_code=200)
async def retry_mail(db: Db, mail_id: FromPath[str]) -> Mail:
    """Queue again a mail that was refused or has expired. One with a single-use link cannot be."""
    return await db.change(operating.retry_mail, mail_id)


router = Router("/mails", route_handlers=[list_mails, send_test_mail, retry_mail], tags=["Mail"])
