from saltgate.billing.core.urls import CONSOLE_PREFIX
from saltgate.billing.users.schemas import PasswordLink

PREFIX = CONSOLE_PREFIX


def join_url(origin: str, link: PasswordLink) -> str:
    return f"{origin}{PREFIX}/join/{link.token}"
