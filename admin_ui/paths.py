from saltgate.billing.accounts.brand import Brand
from saltgate.billing.core.urls import CONSOLE_PREFIX
from saltgate.billing.users.schemas import PasswordLink

PREFIX = CONSOLE_PREFIX


def logo_url(brand: Brand) -> str:
    return f"{PREFIX}/logo.png?v={brand.logo_version}"


def join_url(origin: str, link: PasswordLink) -> str:
    return f"{origin}{PREFIX}/join/{link.token}"
