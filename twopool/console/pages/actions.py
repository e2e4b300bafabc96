"""Starting an action, following it, and the list of those that were started."""

from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response

from twopool.console.actions import Action
from twopool.console.visit import Visit, serve


def _action(visit: Visit) -> Action:
    return visit.state.actions.find(visit.request.path_params["id"])


async def begin(visit: Visit, action: Action) -> Response:
    await visit.state.actions.start(action, visit.who).wait()
    return visit.redirect(f"/activity/{action.id}")


async def start(visit: Visit) -> Response:
    return await begin(visit, _action(visit))


async def stop(visit: Visit) -> Response:
    await visit.state.actions.stop(action := _action(visit), visit.who)
    return visit.redirect(f"/activity/{action.id}")


async def follow(visit: Visit) -> Response:
    action = _action(visit)
    if action.job is None:
        return visit.redirect(action.back)
    if action.job.result and action.job.result.report:
        return visit.redirect(f"/analyze/{action.id}")
    return visit.page("action.html", action=action, job=action.job)


async def download(visit: Visit) -> Response:
    job = _action(visit).job
    if not (job and job.result and job.result.file):
        raise HTTPException(404, "That export is no longer kept. Export the messages again.")
    name = f"{visit.state.config.namespace}-parked.jsonl"
    return FileResponse(job.result.file, media_type="application/jsonl", filename=name)


async def activity(visit: Visit) -> Response:
    return visit.page("activity.html", actions=visit.state.actions.started)


ROUTES = [
    serve("GET", "/activity", activity),
    serve("GET", "/activity/{id}", follow),
    serve("GET", "/activity/{id}/download", download),
    serve("POST", "/activity/{id}", start),
    serve("POST", "/activity/{id}/stop", stop),
]
