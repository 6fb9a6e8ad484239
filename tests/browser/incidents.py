"""What the console says when things go wrong, for tests/it/console/incidents.rs."""

import json
import os
import re
import signal

from playwright.sync_api import Locator, Page, expect

from console import look, main


def card(page: Page, agent: str) -> Locator:
    return page.locator(f'aside .card[data-key="demo/{agent}"]')


def calm(page: Page, agent: str) -> None:
    expect(page.locator(f'.node.good[data-agent="{agent}"]')).to_be_visible()
    expect(page.locator("aside h2")).to_have_text("Nothing needs attention")
    expect(page.locator("#clock .good")).to_contain_text("Live")


def blames_back(page: Page) -> None:
    expect(card(page, "front").locator(".hint")).to_contain_text("It begins at demo/back")
    expect(card(page, "middle").locator(".hint")).to_contain_text("Its calls to demo/back")
    expect(page.locator("aside .card > .name").first).to_have_text("demo/back")
    expect(page.locator('.node[data-agent="demo/back"]')).not_to_contain_class("good")


def hangs(page: Page, finding: str) -> None:
    expect(card(page, "back")).to_contain_text(finding)
    blames_back(page)
    look(page, f"hangs-{finding[:1]}")


def frozen(page: Page, pids: str) -> None:
    for pid in json.loads(pids).values():
        calm(page, "demo/quits")
        os.kill(pid, signal.SIGSTOP)
        try:
            expect(page.get_by_role("alert")).to_contain_text(re.compile("slow|Cannot read"))
            expect(page.locator("#clock .good")).to_have_count(0)
            expect(page.get_by_text("Nothing needs attention")).to_have_count(0)
        finally:
            os.kill(pid, signal.SIGCONT)
    calm(page, "demo/quits")


def gone(page: Page, _: str) -> None:
    for agent in ["quits", "freezes"]:
        expect(card(page, agent)).to_contain_text("no instance is left")
    expect(page.get_by_role("alert")).to_contain_text("Redis is nearly full")
    look(page, "gone")


def unseen(page: Page, _: str) -> None:
    expect(card(page, "caller")).to_contain_text('capability "translate"')
    expect(card(page, "worker")).to_contain_text("500 from the agent, after its 202")
    expect(page.locator('.label[data-to="demo/worker"]')).to_contain_text("100% failed")
    look(page, "unseen")


def refused(page: Page, _: str) -> None:
    blames_back(page)
    look(page, "refused")
    page.locator('.label[data-to="demo/back"]').click()
    causes = page.locator("aside .card")
    expect(causes).to_have_count(4)
    for text in ["policy.allow", "policy.deny", "Such as /403/export"]:
        expect(causes.filter(has_text=text)).to_contain_text(re.compile(r"403 .* last \d+ s ago"))
    look(page, "refused-edge")


def sessions(page: Page, call: str) -> None:
    opened = page.locator(".sessions section")
    page.locator("#tabs").get_by_text("Suspicious").click()
    page.get_by_role("link", name="same").click()
    expect(opened.locator("h2")).to_have_text("demo/caller → demo/worker")
    expect(opened.locator(".turn")).to_contain_text("suspicious")

    page.get_by_role("link", name="Sessions", exact=True).click()
    expect(opened.locator("p.code")).to_have_text("first")
    page.get_by_role("searchbox").fill("second")
    expect(page.get_by_text("No sessions")).to_be_visible()
    assert page.request.post(call, headers={"Agent-Reach-Session-ID": "second"}).ok
    expect(opened.locator("p.code")).to_have_text("second")
    copied = page.url
    page.goto("about:blank")
    page.goto(copied)
    expect(opened.locator("p.code")).to_have_text("second")
    expect(page.get_by_role("searchbox")).to_have_value("second")

    page.get_by_role("link", name="Agents", exact=True).click()
    page.get_by_role("searchbox").fill("quote")
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(1)


def masked(page: Page, _: str) -> None:
    page.get_by_role("link", name="Sessions", exact=True).click()
    turn = page.locator(".turn")
    for text in ["page=2&api_key=***", "#access_token=***", '"password": "***"', '_tokens": 77']:
        expect(turn).to_contain_text(text)
    assert "hush" not in page.content()


def readable(page: Page, text: str) -> None:
    given = json.loads(text)
    name = given["name"]

    def fail(agent: str, times: int) -> None:
        for _ in range(times):
            page.request.post(f"{given['sidecar']}/agents/{agent}/500")

    node = page.locator(f'.node[data-agent="demo/{name}"]')
    expect(node).to_contain_class("bad")
    assert "".join(node.locator(".id").all_text_contents()) == name
    assert node.bounding_box()["width"] <= node.locator("rect").bounding_box()["width"] + 1
    look(page, "long-names")

    # The focus stays with its agent while others overtake it, and while it overtakes them.
    fail("omega", 2)
    for view, links in [("", "aside .card > .name"), ("view=agents", "tbody .name")]:
        page.evaluate("view => location.hash = view", view)
        omega = page.locator(links, has_text="demo/omega")
        expect(page.locator(links).first).to_have_text("demo/omega")
        omega.focus()
        for agent, times in [("alpha", 5), ("omega", 5)]:
            fail(agent, times)
            expect(page.locator(links).first).to_have_text(f"demo/{agent}")
            expect(omega).to_be_focused()

    page.set_viewport_size({"width": 375, "height": 667})
    is_cut = """() => [...document.querySelectorAll('main :not(svg, svg *)')].some((one) =>
        getComputedStyle(one).overflowX === 'hidden' && one.scrollWidth > one.clientWidth + 1)"""
    for view, shown in [
        ("", "aside h2"),
        (f"agent=demo/{name}", "aside h2"),
        (f"view=request&q={given['trace']}", ".request .card"),
        ("view=sessions", ".sessions section h2"),
    ]:
        page.evaluate("view => location.hash = view", view)
        expect(page.locator(shown)).to_contain_text(name if view else "Needs attention")
        expect(page.locator(shown)).to_be_in_viewport()
        assert not page.evaluate(is_cut)
        look(page, f"phone-{view[:9]}")
    page.locator(".turn > summary").click()
    expect(page.locator(".payload").first).to_contain_text("Zürich 東京 😀")
    expect(page.locator(".payload").first).to_contain_text(r"c:\\u0041")
    assert page.locator(".sessions section").evaluate("it => it.scrollWidth <= it.clientWidth")


if __name__ == "__main__":
    main([calm, hangs, frozen, gone, unseen, refused, sessions, masked, readable])
