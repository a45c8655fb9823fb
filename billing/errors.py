class BillingError(Exception):
    """Something that the caller can be told in so many words. `param` names the field at fault."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidInputError(BillingError):
    pass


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
