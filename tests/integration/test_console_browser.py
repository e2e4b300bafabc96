"""`twopool console` in Chromium, with a real broker and worker."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import eventually
from tests.support.proxy import Proxy
from tests.support.waiting import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)

MARKUP = "<img src=x><b id=made>bold</b>"
CONFIG = """
    namespace = "shop"
    [routes.orders]
    retry = { first = "10m" }
    [routes.prices]
    kind = "reference"
    [schedules.nightly]
    route = "prices"
    cron = "0 3 1 1 *"
    """
HANDLERS = """
    from twopool import App, Park

    app = App()

    @app.handler("orders")
    async def order(message):
        if message.pool == "primary" and "park" in message.data:
            raise Park(message.data["park"])
        if message.pool == "primary" and "fail" in message.data:
            raise ConnectionError("the warehouse is down")
        print("ran", message.data["n"], flush=True)

    @app.handler("prices")
    async def price(message):
        pass
    """


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "install Chromium, as scripts/test does"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def shop(browser, url, write, spawn, free_port):
    """The open console, its process, a worker, and the proxy between console and broker."""
    write("twopool.toml", CONFIG)
    write("handlers.py", HANDLERS)
    with Proxy(url) as proxy, browser.new_context() as context:
        worker = spawn("run", "handlers:app", "--processes", 0)
        console = spawn("console", "--http", free_port, "--url", proxy.url)
        worker.wait_for("ready")
        console.wait_for("token=")
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        page.on("request", lambda sent: f":{free_port}/" in sent.url or faults.append(sent))
        page.goto(re.search(r"http://\S+", console.output)[0])
        yield page, console, worker, proxy
        assert faults == []


def go(page, section):
    page.get_by_label("Sections").get_by_role("link", name=section).click()


def act(page, link, question, result):
    link.click()
    expect(page.get_by_role("heading", name=question)).to_be_visible()
    page.locator("main").get_by_role("button").click()
    expect(page.get_by_text(result)).to_be_visible()
    page.get_by_role("link", name="Go back").click()


def test_parked_and_waiting_messages_are_found_read_and_acted_on(shop, client):
    page, console, worker, _ = shop
    noted = {"twopool-group": MARKUP, MARKUP: MARKUP}
    client.publish_many("shop", "orders", [{"n": n, "park": "no stock"} for n in range(30)])
    client.publish("shop", "orders", {"n": 30, "park": MARKUP}, headers=noted, message_id="odd")
    client.publish_many("shop", "orders", [{"n": n, "fail": 1} for n in (40, 41)])
    expect(page.get_by_text("Route orders has 31 parked messages.")).to_be_visible()
    expect(page.locator("#to-Waiting")).to_have_text("Waiting 2")

    go(page, "Parked")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#messages tbody tr")).to_have_count(6)
    page.wait_for_load_state()
    page.keyboard.press("/")
    page.keyboard.type("bold\n")
    expect(page).to_have_url(re.compile(r"/parked\?q=bold&look="))
    expect(page.locator("#groups td", has_text=MARKUP)).to_have_count(2)
    page.get_by_role("link", name="odd").click()
    expect(page.locator("#body")).to_be_visible()
    assert json.loads(page.locator("#body").inner_text()) == {"n": 30, "park": MARKUP}
    assert page.locator("#made, main img").count() == 0
    act(page, page.get_by_role("link", name="Replay"), "Replay 1 parked message?", "Replayed 1")
    worker.wait_for("ran 30")

    go(page, "Parked")
    purge = page.get_by_role("row", name="no stock").get_by_role("link", name="Purge")
    act(page, purge, "Purge 30 parked messages?", "Deleted 30 messages.")
    expect(page.get_by_text("Nothing is parked")).to_be_visible()
    assert client.count("shop.orders.parked") == 0

    go(page, "Waiting")
    run = page.get_by_role("row", name="the warehouse is down").get_by_role("link", name="Run now")
    act(page, run, "Run 2 waiting messages?", "Sent 2 messages")
    worker.wait_for("ran 40")
    worker.wait_for("ran 41")
    assert console.output.count(" finished: ") == 3


def test_the_pools_are_watched_paused_and_analyzed_and_old_numbers_are_marked(shop, client):
    page, console, worker, proxy = shop
    page.get_by_role("link", name="orders", exact=True).click()

    def chart_shows_a_wait():
        client.publish("shop", "orders", {"n": 0})
        page.wait_for_timeout(100)
        return re.search(r"median\s*[\d.,]+m?s", page.locator("#chart-wait").inner_text())

    eventually(chart_shows_a_wait)
    page.get_by_role("link", name="Pause").click()
    page.get_by_role("button", name="Pause").click()
    eventually(lambda: client.consumers("shop.orders.primary") == 0)
    client.publish("shop", "orders", {"n": 1})
    go(page, "Overview")
    expect(page.locator("#flow-orders .primary b")).to_have_text("1")
    page.get_by_role("button", name="Resume").click()
    worker.wait_for("ran 1")

    go(page, "Analyze")
    page.get_by_label("Route", exact=False).first.select_option("prices")
    page.get_by_label("One run takes").fill("50ms")
    page.get_by_role("button", name="Analyze").click()
    expect(page.get_by_role("heading", name="Listening")).to_be_visible()
    client.publish_many("shop", "prices", [{"sku": n % 2} for n in range(100)])
    page.get_by_role("button", name="Finish now").click()
    expect(page.locator("#advice")).to_contain_text('[routes.prices]\nkind = "reference"')
    expect(page.locator(".figures")).to_contain_text("98.0%")

    page.set_viewport_size({"width": 375, "height": 700})
    for section, text in [
        ("Workers", f":{worker.pid}"),
        ("Schedules", "01 Jan 03:00"),
        ("Overview", "Backlog"),
    ]:
        go(page, section)
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") == 375

    proxy.refusing = True
    proxy.cut()
    expect(page.get_by_text("The broker cannot be read.")).to_be_visible()
    expect(page.locator("#live")).to_have_css("opacity", "0.5")
    proxy.refusing = False
    expect(page.locator("#pulse")).to_have_text("Live")
    console.stop()
    expect(page.get_by_text("The console does not answer.")).to_be_visible()
    expect(page.locator("#live")).to_have_css("opacity", "0.5")
    assert "Traceback" not in console.output
