"""An app of one route, for tests that use the harness."""

from twopool import App, Config, Message


def one_route(handler=None, *, batch=False, key=None, **route):
    """The route is `work`, in the namespace `shop`. It parks a message at its first failure."""
    app = App(Config(namespace="shop", routes={"work": {"retry": {"attempts": 1}, **route}}))
    (app.batch if batch else app.handler)("work", key=key)(handler or taking(object))
    return app


def taking(body_type):
    """A handler of `Message[body_type]` that reads the body. `object` leaves it untyped."""

    async def handler(message):
        _ = message.data

    if body_type is not object:
        handler.__annotations__["message"] = Message[body_type]
    return handler
