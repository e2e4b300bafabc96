"""Pausing a route, and resuming it."""

from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.responses import Response

from twopool.config import format_duration, parse_duration
from twopool.console.actions import Action, Done
from twopool.console.filters import Filters
from twopool.console.formats import sentence
from twopool.console.jobs import Job
from twopool.console.visit import Visit, serve
from twopool.errors import ConfigError
from twopool.fleet.pauses import PauseRecord
from twopool.operate import pauses
from twopool.operate.live import LiveNamespace, open_namespace

PATIENCE = 2  # seconds, after which the change gets a progress page


async def form(visit: Visit, mistake: str | None = None, **given: str) -> Response:
    name, state = visit.request.path_params["name"], visit.state
    if state.actions.read_only:
        raise HTTPException(403, "This console is read-only.")
    return visit.page(
        "pause.html",
        400 if mistake else 200,
        name=name,
        route=state.config.route(name),
        depths=state.history.latest(name),
        given=given,
        mistake=mistake,
    )


async def pause(visit: Visit) -> Response:
    given = await visit.form()
    scope = PauseRecord(visit.request.path_params["name"], given.get("pool"), given.get("group"))
    try:
        scope.check(visit.state.config)
        seconds = parse_duration(given["for"]) if "for" in given else None
    except ConfigError as fault:
        return await form(visit, str(fault), **{k: given.get(k, "") for k in ("pool", "group")})
    length = "until it is resumed" if seconds is None else f"for {format_duration(seconds)}"

    async def change(live: LiveNamespace) -> str:
        return f"Paused {await pauses.pause(live, *scope.scope, seconds, visit.who)} {length}."

    return await _act(visit, f"Pause {scope}", length, change)


async def resume(visit: Visit) -> Response:
    given = await visit.form()
    group = next((each.value for each in Filters(given, visit.state.aliases).exact.values()), None)
    scope = PauseRecord(visit.request.path_params["name"], given.get("pool"), group)

    async def change(live: LiveNamespace) -> str:
        lifted = (await pauses.resume(live, *scope.scope)).lifted
        return f"Resumed {scope}." if lifted else sentence(f"{scope} was not paused")

    return await _act(visit, f"Resume {scope}", "on all workers", change)


async def _act(
    visit: Visit, title: str, scope: str, change: Callable[[LiveNamespace], Awaitable[str]]
) -> Response:
    state, name = visit.state, visit.request.path_params["name"]
    back = f"/routes/{name}" if name in state.config.routes else "/"

    async def work(_: Action, job: Job[Done]) -> Done:
        async with open_namespace(state.settings, state.config, job) as live:
            return Done(await change(live))

    job = state.actions.start(action := Action(title, scope, back, work), visit.who)
    await job.wait(PATIENCE)
    shows = job.result and await state.monitor.catch_up(PATIENCE)
    return visit.redirect(back if shows else f"/activity/{action.id}")


ROUTES = [
    serve("GET", "/routes/{name}/pause", form),
    serve("POST", "/routes/{name}/pause", pause),
    serve("POST", "/routes/{name}/resume", resume),
]
