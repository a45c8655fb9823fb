from litestar import Router, get, patch, post
from litestar.params import FromPath, FromQuery, JSONBody
from msgspec import UNSET

from saltgate.billing.accounts import brand
from saltgate.billing.accounts.brand import Brand, BrandChange
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.sign_up import approval, repository, settings
from saltgate.billing.sign_up.schemas import Decided, Refusal, SignUp, SignUpSettings, SignUpSettingsChange
from saltgate.gateway.admin.scope import Db, Warnings
from saltgate.gateway.http.dependencies import InjectedPage


class SavedSignUpSettings(SignUpSettings, frozen=True):
    warnings: Warnings = UNSET


class DecidedSignUp(SignUp, frozen=True):
    warnings: Warnings = UNSET


@get("/brand")
async def get_brand(db: Db) -> Brand:
    return await db.read(brand.get_brand)


@patch("/brand")
async def update_brand(db: Db, data: JSONBody[BrandChange]) -> Brand:
    """Change the name and logo that tenants and the public see. `logo` is the image's file, in base64."""
    return await db.change(brand.update_brand, data)


@get("/sign-up-settings")
async def get_sign_up_settings(db: Db) -> SignUpSettings:
    return await db.read(settings.get_sign_up_settings)


@patch("/sign-up-settings")
async def update_sign_up_settings(db: Db, data: JSONBody[SignUpSettingsChange]) -> SavedSignUpSettings:
    return await db.change_with_warnings(SavedSignUpSettings, settings.update_sign_up_settings, data)


@get("/sign-ups")
async def list_sign_ups(db: Db, page: InjectedPage, status: FromQuery[Decided | None] = None) -> Page[SignUp]:
    """The requests for an account that have no tenant yet."""
    return await db.read(repository.list_applications, page, status)


@post("/sign-ups/{sign_up_id:str}/approve", status_code=200)
async def approve_sign_up(db: Db, sign_up_id: FromPath[str]) -> DecidedSignUp:
    """Mail the applicant a link that opens the account, in place of any earlier one."""
    return await db.change_with_warnings(DecidedSignUp, approval.approve, sign_up_id)


@post("/sign-ups/{sign_up_id:str}/decline", status_code=200)
async def decline_sign_up(db: Db, sign_up_id: FromPath[str], data: JSONBody[Refusal]) -> DecidedSignUp:
    """Tell the applicant, and end any link that an approval gave it."""
    return await db.change_with_warnings(DecidedSignUp, approval.decline, sign_up_id, data)


router = Router(
    "/",
    route_handlers=[
        get_brand,
        update_brand,
        get_sign_up_settings,
        update_sign_up_settings,
        list_sign_ups,
        approve_sign_up,
        decline_sign_up,
    ],
    tags=["Sign-up"],
)
