"""What all routes of the Stripe stand-in share: their table, refusals and pages of lists."""


class RefusalError(Exception):
    pass


class DeclineError(Exception):
    """Its argument is Stripe's error object."""


class Routes(list):
    def add(self, method, path, params_type):
        def register(function):
            self.append((method, f"/v1/{path}".replace("{}", "([^/]+)"), params_type, function))
            return function

        return register


def require(condition, message):
    if not condition:
        raise RefusalError(message)


def page(account, kind, given):
    size, since = min(given.pop("limit", 10), account.page_size), given.pop("created", {"gte": 0})["gte"]
    after = given.pop("starting_after", None)
    found = [one for one in reversed(account.all(kind, **given)) if one["created"] >= since]
    rest = found[[one["id"] for one in found].index(after) + 1 :] if after else found
    return {"object": "list", "data": rest[:size], "has_more": len(rest) > size}
