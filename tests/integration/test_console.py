"""The console over HTTP: who gets in, what it changes, and what it leaves alone."""

# ruff: noqa: F811

import json
import re
from contextlib import ExitStack
from html import unescape

import pytest
from fastapi import FastAPI
from pamqp.commands import Basic
from starlette.responses import RedirectResponse
from starlette.testclient import TestClient

from tests.integration.operating import declare, twopool
from tests.integration.test_parked import PARKED, SECONDARY, numbers, park  # noqa: F401
from tests.support import eventually
from tests.support.proxy import Proxy
from twopool import ConfigError
from twopool.console import Console, access, monitor

TOKEN = "a-token-that-is-long-enough"
HOME = "http://127.0.0.1:8080"
PAGES = ["/", "/routes/orders", "/parked", "/waiting", "/workers", "/schedules", "/drift"]
PAGES += ["/analyze", "/activity"]


@pytest.fixture(autouse=True)
def _configured(write, monkeypatch, free_port):
    write("twopool.toml", 'namespace = "shop"\nroutes = { orders = {}, audit = {} }')
    monkeypatch.setenv("TWOPOOL_URL", f"amqp://ann:s3cret@127.0.0.1:{free_port}/")  # nobody's
    monkeypatch.setattr(monitor, "WATCHED_PAUSE", 0.2)


@pytest.fixture
def declared(client):
    declare()


@pytest.fixture
def visit():
    """`visit(**options)` is a browser that has signed in to a new console."""

    def visit(app=None, **options):
        console = app or Console(**{"token": TOKEN} | options)
        web = stack.enter_context(TestClient(console, HOME, headers={"Origin": HOME}))
        if not app:
            web.get(f"/pulse?token={TOKEN}")
        return web

    with ExitStack() as stack:
        yield visit


def settled(web, page):
    """Follow a page's progress, as its script does."""
    page = web.get(page) if isinstance(page, str) else page

    def has_ended():
        nonlocal page
        if busy := re.search(r'data-refresh="([^"]*)" data-busy', page.text):
            page = web.get(unescape(busy[1]), headers={"twopool-refresh": "1"})
        return not busy

    eventually(has_ended)
    return page.text


def links(text, label):
    return [unescape(to) for to in re.findall(rf'href="([^"]*)"[^>]*>{label}</a>', text)]


def target(text):
    return re.search(r'action="([^"]*/activity/[^"]*)"', text)[1]


def test_nothing_is_shown_without_the_token_and_it_leaves_the_address(visit):
    web = visit()
    web.cookies.clear()
    for address in (*PAGES, "/pulse", "/?token=wrong", "/?token=é", "/nothing"):
        page = web.get(address)
        assert (page.status_code, "shop" in page.text) == (401, False)

    page = web.get(f"/activity?token={TOKEN}&q=1")
    assert (page.status_code, page.url) == (200, f"{HOME}/activity?q=1")
    assert "HttpOnly" in page.history[0].headers["set-cookie"]
    cookies = dict(web.cookies)
    assert web.post("/sign-out").status_code == 401
    web.cookies.update(cookies)
    assert web.get("/activity").status_code == 401


def test_a_password_is_taken_only_from_the_form_and_guesses_are_limited(visit):
    web = visit(token=None, password="correct horse")
    assert web.get("/?token=correct horse").status_code == 401
    page = web.post("/sign-in", data={"secret": "correct horse", "onward": "//activity"})
    assert (page.status_code, page.url) == (200, f"{HOME}/activity")
    web.cookies.clear()
    tries = range(access.MOST_GUESSES)
    assert {web.post("/sign-in", data={"secret": n}).status_code for n in tries} == {401}
    assert web.post("/sign-in", data={"secret": "correct horse"}).status_code == 429


@pytest.mark.parametrize(
    "options", [{}, {"token": ""}, {"password": "short"}, {"token": TOKEN, "hosts": ["*"]}]
)
def test_a_console_with_no_sound_login_is_refused(options):
    with pytest.raises(ConfigError):
        Console(**options)


def test_the_command_needs_a_secret_beyond_loopback(monkeypatch):
    monkeypatch.delattr("socket.create_server")  # so that nothing listens, whatever it decides
    done = twopool("console", "--http", "0.0.0.0:8080")
    assert (done.exit_code, "TWOPOOL_CONSOLE_PASSWORD" in done.stderr) == (2, True)


def test_host_and_origin_are_checked_and_every_answer_has_the_policy(visit):
    web = visit(hosts=["ops.example.com"])
    answers = [
        (400, web.get("/activity", headers={"Host": "other.example:8080"})),
        (401, web.get("/activity", headers={"Host": "OPS.example.com"})),
        (200, web.get("/activity", headers={"Host": "[::1]:8080"})),
        (403, web.get("/parked", headers={"Sec-Fetch-Site": "same-site"})),
        (403, web.post("/sign-out", headers={"Origin": "http://127.0.0.1:9090"})),
        (403, web.post("/sign-out", headers={"Origin": "null"})),
        (405, web.get("/sign-out")),
        (404, web.get("/routes/order")),
        (413, web.post("/analyze", data={"by": "x" * 70_000})),
        (200, web.get("/static/console.js")),
    ]
    for status, answer in answers:
        assert answer.status_code == status, answer.request.headers
        assert answer.headers["content-security-policy"].startswith("default-src 'none'")
    del web.headers["Origin"]
    assert web.post("/sign-out").status_code == 403


def test_every_page_says_that_the_broker_is_down_and_none_shows_its_password(visit):
    web = visit()
    eventually(lambda: "The broker cannot be read" in web.get("/pulse").text)
    for address in PAGES:
        text = settled(web, address)
        assert "The broker cannot be read" in text
        assert "Not live" in text
        assert "s3cret" not in text
    assert "could not be read" in settled(web, "/parked")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("route=order", "did you mean"),
        ("where=customer", "json:PATH=VALUE"),
        ("by=colour", "is not a field"),
        ("page=-1", "1 or more"),
        ("as.error=0", "no longer known"),
    ],
)
def test_a_bad_filter_names_its_cause(visit, query, cause):
    page = visit().get(f"/parked?{query}")
    assert (page.status_code, cause in page.text) == (400, True)


def test_an_action_touches_what_it_counted_once_and_is_logged(
    declared, park, visit, client, caplog
):
    error = "cannot reach postgres://app:hunter2@db/shop\nsecond line"
    park(range(30), error=error, group="acme", age=1000)
    park([30, 31], error="other", age=1000)
    web = visit()
    listing = settled(web, "/parked")
    assert "hunter2" not in listing
    assert "postgres://app:***@db/shop" in listing

    question = settled(web, links(listing, "Replay")[1])
    assert "Replay 30 parked messages?" in question
    assert web.get(target(question)).url.path == "/parked"  # a GET starts nothing
    assert client.count(SECONDARY) == 0
    park([32], error=error, group="acme")
    for _ in range(2):
        assert "Replayed 30 messages" in settled(web, web.post(target(question)))

    assert numbers(client, SECONDARY) == list(range(30))
    assert numbers(client, PARKED) == [30, 31, 32]
    [line] = [line for line in caplog.messages if "finished" in line]
    assert "token holder at testclient finished: Replay 30 parked messages" in line
    assert "hunter2" not in line
    assert "\n" not in line


def test_paging_and_refreshing_do_not_read_the_queue_again(declared, park, visit, url):
    park(range(60))
    with Proxy(url) as proxy:
        web = visit(url=proxy.url)
        first = settled(web, "/parked?route=orders")
        consumed = proxy.sent[Basic.Consume.index]
        [next_page] = links(first, "Next")
        assert "Page 2 of 3" in web.get(f"/parked{next_page}").text
        assert "passes these filters" in web.get(f"/parked{next_page.split('#')[0]}&q=zoe").text
        for address in ("/", "/parked", "/waiting", "/routes/orders"):
            assert web.get(address, headers={"twopool-refresh": "1"}).status_code == 200
        assert proxy.sent[Basic.Consume.index] == consumed > 0
        assert json.loads(twopool("parked", "list", "--json").stdout)["total"] == 60


def test_read_only_refuses_every_change_but_exports(declared, park, visit, client):
    park([1, 2])
    web = visit(read_only=True)
    listing = settled(web, "/parked")
    assert not links(listing, "Replay") + links(listing, "Purge")
    export = links(listing, "Export")[0]
    analysis = {"route": "orders", "kind": "payload", "cost": "1s", "for": "1s"}
    refused = [
        web.get(export.replace("export", "purge")),
        web.get(export.replace("export", "replay")),
        web.post("/routes/orders/pause"),
        web.post("/routes/orders/resume"),
        web.post("/analyze", data=analysis),
    ]
    assert [answer.status_code for answer in refused] == [403] * 5

    done = settled(web, web.post(target(settled(web, export))))
    lines = web.get(links(done, "Download")[0]).text.splitlines()
    assert sorted(json.loads(line)["body"] for line in lines) == ["1", "2"]
    assert numbers(client, PARKED) == [1, 2]


def test_it_is_mounted_under_a_prefix_behind_the_applications_login(declared, park, visit, caplog):
    async def authorize(request):
        user = request.headers.get("x-user")
        return RedirectResponse("/login") if user is None else user if user == "ann" else None

    console = Console(authorize=authorize)
    site = FastAPI(lifespan=lambda _: console.running())
    site.mount("/ops/queues", console)
    web = visit(site)
    assert web.get("/ops/queues/", follow_redirects=False).headers["location"] == "/login"
    assert web.get("/ops/queues/", headers={"x-user": "bob"}).status_code == 403

    park([1])
    web.headers["x-user"] = "ann"
    for address in PAGES:
        addresses = re.findall(
            r'(?:href|src|action)="(/[^"]*)"', settled(web, f"/ops/queues{address}")
        )
        assert {each[:12] for each in addresses} == {"/ops/queues/"}
    question = settled(web, "/ops/queues/parked/confirm?do=purge")
    assert "Deleted 1 message." in settled(web, web.post(target(question)))
    assert "ann at testclient began: Purge 1 parked message (all routes)." in caplog.messages


def test_one_group_is_paused_for_a_while_and_resumed(write, client, visit):
    write("twopool.toml", 'namespace = "shop"\nroutes.hooks.group = {}')
    declare()
    web, form = visit(), {"group": "a&b\tc", "pool": "secondary"}
    page = web.post("/routes/hooks/pause", data=form | {"for": "soon"})
    assert (page.status_code, "write a duration" in page.text) == (400, True)

    settled(web, web.post("/routes/hooks/pause", data=form | {"for": "1h"}))
    [pause] = json.loads(twopool("status", "--json").stdout)["pauses"]
    assert (pause["group"], pause["pool"], pause["by"]) == (
        *form.values(),
        "token holder at testclient",
    )
    fields = r'type="hidden" name="(pool|\w+\.group)" value="([^"]*)"'
    resume = dict(eventually(lambda: re.findall(fields, web.get("/routes/hooks").text)))
    settled(web, web.post("/routes/hooks/resume", data=resume))
    assert json.loads(twopool("status", "--json").stdout)["pauses"] == []


def test_drift_names_what_is_missing(declared, visit, client):
    client.delete_queue("shop.audit.parked")
    web = visit()
    assert "shop.audit.parked" in settled(web, "/drift")
    eventually(lambda: "differs from the configuration" in web.get("/").text)
