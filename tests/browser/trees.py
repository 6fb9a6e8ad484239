"""Follows one request in the console, for tests/it/console/requests.rs."""

from playwright.sync_api import Page, expect

from console import look, main


def failed(page: Page, context: str) -> None:
    page.get_by_role("searchbox").fill(context)
    calls = page.locator(".call")
    expect(calls.locator("summary b")).to_have_text(
        ["demo/front", "demo/stock", "demo/middle", "demo/back"]
    )
    assert [call.get_attribute("data-depth") for call in calls.all()] == ["0", "1", "1", "2"]
    expect(calls.locator(".badge")).to_have_text(["500", "200", "500", "503", "failed first"])
    expect(calls.last.locator(".number")).to_contain_text("s")
    expect(page.locator(".request .card")).to_contain_text("Failed first: demo/middle → demo/back")
    bars = [bar.bounding_box() for bar in page.locator(".bar rect").all()]
    assert bars[0]["x"] < bars[1]["x"] < bars[2]["x"] < bars[3]["x"], bars
    assert bars[0]["width"] > bars[2]["width"] > bars[3]["width"], bars
    calls.last.locator("summary").click()
    look(page, "request")
    page.reload()
    expect(calls).to_have_count(4)

    page.get_by_role("searchbox").fill("order-1")
    expect(page.get_by_text("neither a context id nor a trace id")).to_be_visible()
    page.get_by_role("searchbox").fill("a" * 32)
    expect(page.get_by_text("No calls have this id")).to_be_visible()

    # The example of a cause leads to its request.
    page.evaluate("location.hash = 'agent=demo/back'")
    page.locator(".example a").click()
    expect(calls).to_have_count(4)


def greeted(page: Page, context: str) -> None:
    page.get_by_role("link", name="Request", exact=True).click()
    page.get_by_role("searchbox").fill(context)
    expect(page.locator(".call summary b")).to_have_text(["demo/greeter", "demo/echo"])
    expect(page.locator(".call .badge")).to_have_text(["200", "200"])
    expect(page.locator(".request .card")).to_have_count(0)


if __name__ == "__main__":
    main([failed, greeted])
