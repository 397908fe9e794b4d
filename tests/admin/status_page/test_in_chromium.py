import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.serving import Coordinator, model_of
from tests.support.vllm import Vllm
from tests.support.waiting import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x id=injected>"

pytestmark = pytest.mark.skipif(CHROMIUM is None and not os.environ.get("CI"), reason="Chromium is not installed")

LOWEST_CONTRAST = """() => {
  const light = (color) => color.match(/[\\d.]+/g).slice(0, 3).map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0.05);
  const texts = [...document.querySelectorAll("span, td, th, p, li, label, h2, .link")];
  return Math.min(...texts.map((node) => {
    const behind = getComputedStyle(node.closest("section, #problems, body")).backgroundColor;
    const ratio = light(getComputedStyle(node).color) / light(behind);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def check_with_made_up_figures(page, status):
    """The page's polls are answered from `status`, and it is made to poll at once, so that nothing here waits."""
    stalled = []
    page.route("**/status", lambda route: stalled.append(route) if stalled else route.fulfill(json=status))

    def refresh():
        page.evaluate("document.getElementById('login').onsubmit(new Event('submit'))")

    def arrives(name, **fields):
        status["requests"].insert(0, status["requests"][-1] | {"request_id": name, "prompt_tokens": 1726} | fields)
        refresh()
        return page.locator("#requests tr", has_text=name)

    attempt = status["requests"][0]["attempts"][0]
    hit = {"reason": "cache_hit", "predicted_cached_tokens": 1700, "reported_cached_tokens": None}
    expect(arrives("x" * 100, **hit | {"reported_cached_tokens": 32})).to_contain_text("2% cached")
    expect(retried := arrives("second-try", **hit, attempts=[attempt] * 2)).to_contain_text("retried once")
    assert "1,700" not in retried.inner_text() and "cached" not in retried.inner_text()
    expect(arrives("bad-request", **hit, status=400)).to_contain_text("refused by the engine")

    retried.locator("button").focus()
    expect(arrives("newer")).to_be_visible()
    expect(retried.locator("button")).to_be_focused()
    page.locator("#ranks tbody td").first.select_text()
    selected = page.evaluate("String(getSelection())")
    status["instances"][0]["ranks"].reverse()
    expect(arrives("newest")).to_be_visible()
    assert page.evaluate("String(getSelection())") == selected != ""
    page.evaluate("getSelection().removeAllRanges()")

    point = dict.fromkeys(("reported_hit_rate", "mean_first_token_seconds", "p90_first_token_seconds"))
    point |= {"time": 1, "requests_per_second": 1, "predicted_hit_rate": 0.9}
    status |= {"history": [point | {"predicted_hit_rate": 0.1}], "recent": point, "recent_seconds": 300}
    status["troubles"] = [{"summary": "other is not served", "detail": "Requests for other fail."}]
    for share in status["rank_shares"]:
        share["open_time"] = 0.1 if share["dp_rank"] else 0.9
    refresh()
    expect(page.locator("#summary")).to_have_text("Degraded: other is not served")
    expect(page.locator("#hit-rate .legend span")).to_have_text(["last 5 min:", "not reported", "predicted 90%"])
    expect(page.locator("#ranks tbody tr").first).to_contain_text("rank 1")
    page.get_by_role("button", name="Share of load").click()
    expect(page.locator("#ranks tbody tr").first).to_contain_text("rank 0")

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.evaluate("document.getElementById('ranks').scrollLeft = 500")
    assert 0 <= page.locator("#ranks tbody td").first.bounding_box()["x"] < 60
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5, scheme

    stalled.append(None)
    page.evaluate("{ const real = AbortSignal.timeout; AbortSignal.timeout = (ms) => real(ms / 20); }")
    refresh()
    expect(page.locator("#summary")).to_contain_text("the coordinator does not answer")
    page.unroute_all(behavior="ignoreErrors")
    page.reload()


def test_an_operator_signs_in_watches_the_fleet_and_explains_requests(smol_tokenizer):
    expect.set_options(timeout=60_000)
    with (
        Vllm(smol_tokenizer, dp_size=2) as engine,
        Coordinator(models=[model_of(engine)], admin={"api_key": "sesame"}) as coordinator,
        sync_playwright() as playwright,
    ):
        coordinator.wait_serving(engine)
        eventually(lambda: coordinator.admin.get("/status").status_code == 200)
        body = {"model": engine.model, "prompt": "tide " * 100, "max_tokens": 2, "stream": True}
        coordinator.post("/v1/completions", body, {"x-request-id": MARKUP})
        eventually(lambda: coordinator.hits(body))

        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(coordinator.admin_url)
        expect(page.locator("#summary")).to_contain_text("admin key is needed")
        page.fill("#key", "“sesame”")
        page.click("#login button")
        assert page.evaluate("sessionStorage.length") == 0, "a key that no header can carry would lock this tab out"
        page.fill("#key", " sesame ")
        page.click("#login button")
        expect(page.locator("#summary")).to_contain_text("Ready")
        expect(page.locator("#ranks tbody tr")).to_have_count(2)
        expect(page.locator("#first-token svg path")).to_have_count(2)

        page.click("#requests button")
        expect(page.locator("#question")).to_have_value(MARKUP)
        expect(page.locator("#explanation")).to_contain_text("Miss cause: new prefix")
        page.fill("#question", json.dumps(body))
        page.click("#explain button")
        expect(page.locator("#explanation")).to_contain_text("cache hit")
        page.fill("#question", "{nonsense")
        page.click("#explain button")
        expect(page.locator("#explanation")).to_contain_text("not valid JSON")

        page.fill("#question", "a pasted prompt")
        page.click("#explain button")
        expect(page.locator("#explanation")).to_contain_text("neither a JSON body nor a request id")
        assert not any("pasted" in url for url in fetched)
        check_with_made_up_figures(page, coordinator.admin.get("/status").json())

        engine.kill()
        expect(page.locator("#summary")).to_contain_text("Not ready")
        expect(page.locator("#problems")).to_contain_text(engine.id)
        assert page.locator("#injected").count() == 0
        assert not errors
        assert all(url.startswith((coordinator.admin_url, "data:")) for url in fetched)
