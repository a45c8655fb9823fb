from billing.users.schemas import Link

PREFIX = "/console"


def join_url(origin: str, link: Link) -> str:
    return f"{origin}{PREFIX}/join/{link.token}"
