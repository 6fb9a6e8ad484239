"""Uses the console in Chromium, for tests/it/console. Usage: console.py CASE URL TEXT

With SCREENSHOTS set to a folder, it leaves a picture of each view there.
"""

import itertools
import os
import shutil
import sys
from collections.abc import Callable

from playwright.sync_api import Page, expect, sync_playwright

PATIENCE_MS = 45_000
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


def look(page: Page, name: str) -> None:
    """Nothing from the mesh has become an element, and nothing sticks out of the window."""
    assert page.locator("main img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def markup(page: Page, text: str) -> None:
    panel = page.locator("aside")
    expect(page.locator(".node")).to_have_count(3)
    expect(page.locator('.label[data-to="demo/worker"]')).to_contain_text("25% failed")
    expect(panel).to_contain_text("no instance of demo/gone is registered")
    look(page, "overview")

    page.locator('.label[data-to="demo/worker"]').click()
    expect(panel).to_contain_text("500 from the agent")
    expect(panel).to_contain_text(f"field {text}")
    look(page, "edge")

    page.locator('.node[data-agent="demo/worker"]').click()
    expect(page.locator(".capability")).to_have_count(4)
    expect(page.locator(".capability").first).to_contain_text(text)
    expect(page.locator(".instance")).to_contain_text(f"version {text}")
    look(page, "agent")

    page.get_by_role("link", name="Agents", exact=True).click()
    page.get_by_role("searchbox").fill("QUOTE")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody")).to_contain_text(text)
    look(page, "agents")

    page.locator("#tabs").get_by_text("Suspicious").click()
    expect(page.locator("tbody")).to_contain_text("is an apology")
    look(page, "suspicious")

    page.get_by_role("link", name="order-1").click()
    turns = page.locator(".turn")
    expect(turns).to_have_count(3)
    expect(turns.nth(1)).to_contain_text("suspicious")
    expect(turns.nth(2)).to_contain_class("bad")
    starts = [bar.bounding_box()["x"] for bar in page.locator(".bar rect").all()]
    assert starts[0] < starts[1] < starts[2], starts
    turns.first.locator("summary").first.click()
    # What was opened stays open over a refresh.
    for _ in range(2):
        page.wait_for_event("response", lambda response: "/api/replay" in response.url)
    for payload in turns.first.locator(".payload").all():
        expect(payload).to_be_visible()
        expect(payload).to_contain_text(text)
    expect(turns.first).to_contain_text(str(2**64 - 1))
    expect(turns.first).to_contain_text("authorization: ***")
    look(page, "session")

    page.evaluate("text => location.hash = new URLSearchParams({agent: text})", text)
    expect(panel).to_contain_text(f"{text} is not registered")
    look(page, "unknown")


def token(page: Page, text: str) -> None:
    for attempt, outcome in [("wrong", "That is not the token."), (text, "No agents yet")]:
        page.get_by_label("This console needs its token").fill(attempt)
        page.get_by_role("button", name="Open").click()
        expect(page.get_by_text(outcome)).to_be_visible()
    page.reload()
    expect(page.get_by_text("No agents yet")).to_be_visible()
    look(page, "empty")


def large(page: Page, culprit: str) -> None:
    nodes = page.locator(".node")
    expect(nodes).to_have_count(200)
    first = page.locator("aside .card").first
    expect(first.locator("a").first).to_have_text(culprit)
    expect(first).to_contain_text("503 unavailable")
    expect(first).to_contain_text("GET /health answers 503")
    expect(page.locator("aside .hint").first).to_contain_text(culprit)
    look(page, "large")

    # Every agent is in view, large enough to read, and clear of every other.
    measure = "all => all.map(one => one.getBoundingClientRect().toJSON())"
    boxes = page.locator(".node rect").evaluate_all(measure)
    [space] = page.locator(".canvas").evaluate_all(measure)
    for box in boxes:
        assert space["left"] <= box["left"] and box["right"] <= space["right"], box
        assert space["top"] <= box["top"] and box["bottom"] <= space["bottom"], box
        assert box["height"] >= 14, box
    for a, b in itertools.combinations(boxes, 2):
        beside = a["right"] <= b["left"] or b["right"] <= a["left"]
        assert beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"], (a, b)

    page.get_by_role("link", name="Only problems").click()
    expect(page.locator(".edge.good")).to_have_count(0)
    assert 2 < nodes.count() < 28
    look(page, "large-problems")

    page.locator(f'.node[data-agent="{culprit}"]').click()
    expect(page.locator(".instance")).to_have_count(2)
    expect(page.locator(f'.edge:not([data-to="{culprit}"])')).to_have_count(0)
    look(page, "large-agent")

    page.get_by_role("searchbox").fill("billing/vault")
    expect(page.locator('.edge[data-from="billing/vault"]')).to_have_count(2)
    look(page, "large-search")

    page.get_by_role("link", name="Everything").click()
    expect(nodes).to_have_count(200)

    page.get_by_role("link", name="Agents", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(200)
    look(page, "large-agents")


def main(cases: list[Callable[[Page, str], None]]) -> None:
    case, url, text = sys.argv[1:]
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    assert chromium, "chromium is not on PATH: `make test` installs it"
    faults = []

    def hear(message) -> None:
        # The browser also logs each refusal by the API, which the cases provoke.
        if message.type == "error" and "/api/" not in message.location["url"]:
            faults.append(message.text)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        page.on("console", hear)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: faults.append(f"a script ran: {dialog.message}"))
        page.on("request", lambda sent: sent.url.startswith(f"{url}/") or faults.append(sent.url))
        try:
            page.goto(url)
            {each.__name__: each for each in cases}[case](page, text)
        finally:
            assert not faults, faults


if __name__ == "__main__":
    main([markup, token, large])
