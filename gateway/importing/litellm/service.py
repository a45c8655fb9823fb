"""Plans a whole import from LiteLLM."""

from saltgate.billing.accounts.settings import get_calendar
from saltgate.gateway.importing.litellm.access import ModelNames
from saltgate.gateway.importing.litellm.accounts import Accounts, label_of
from saltgate.gateway.importing.litellm.config import Config
from saltgate.gateway.importing.litellm.export import Export
from saltgate.gateway.importing.litellm.limits import LimitReader
from saltgate.gateway.importing.litellm.models import models_of
from saltgate.gateway.importing.litellm.rows import Key, Team, User
from saltgate.gateway.importing.planner import Planner


async def plan_import(planner: Planner, config: Config, export: Export) -> None:
    tx, report, differences = planner.tx, planner.report, planner.differences
    for table in (Key, Team, User):
        if export.lacks_pages(table):
            part = f"{len(export.rows(table))} of {export.totals[table.noun]} {table.noun}s"
            differences.add("the export", f"It has {part}. Export the other pages too.")
    for setting in config.unread:
        differences.add(setting, "This setting has no equal, or is set otherwise here.")

    models = models_of(config, export.deployments, differences)
    report.models.left_out += [name for name, model in models.items() if model is None]
    served = await planner.add_models(list(filter(None, models.values())))

    limits = LimitReader(ModelNames(config, served), await get_calendar(tx), tx.now)
    shared = config.sections.general_settings.apply_user_budget_to_team_keys
    accounts = Accounts(export, limits, differences, users_share_budgets=shared)
    for row, cause in accounts.left_out:
        if isinstance(row, Key):
            await planner.leave_out_key(label_of(row), row.token, cause)
        else:
            report.tenants.left_out.append(label_of(row))
            differences.add(label_of(row), f"Left out: {cause}.")
    await planner.add_tenants(accounts.tenants())
    report.differences = differences.listed()
