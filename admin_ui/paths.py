from saltgate.billing.users.schemas import PasswordLink

PREFIX = "/console"


def join_url(origin: str, link: PasswordLink) -> str:
    return f"{origin}{PREFIX}/join/{link.token}"
