class BillingError(Exception):
    """An error whose message is fit to show to the caller. `param` names the field at fault."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidInputError(BillingError):
    @staticmethod
    def of(param: str, problem: str) -> "InvalidInputError":
        """An error whose message begins with the name of the field at fault."""
        return InvalidInputError(f"'{param}' {problem}", param=param)


class NotFoundError(BillingError):
    pass


class ConflictError(BillingError):
    pass


class ForbiddenError(BillingError):
    pass


class TooManyAttemptsError(BillingError):
    pass


class StoreError(BillingError):
    """The database cannot be reached or used."""


class PaymentsError(BillingError):
    """Stripe cannot be reached or used."""
