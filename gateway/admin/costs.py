from litestar import Router

router = Router("/", route_handlers=[], tags=["Costs"])
