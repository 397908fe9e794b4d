import json
import os
import shutil
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.client import CHAT, prose
from tests.support.exchange import Fault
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


@pytest.fixture(scope="module")
def fleet(smol_tokenizer):
    """Two ranks and a canary, after a team has sent one prompt and then two chats that start with the time."""
    expect.set_options(timeout=30_000)
    with Vllm(smol_tokenizer, dp_size=2) as engine, Vllm(smol_tokenizer) as canary, sync_playwright() as playwright:
        model = model_of(engine)
        model["instances"].append(canary.config(traffic_share=0.001, labels={"release": MARKUP}))
        keys = [{"name": "search", "key": "search-key", "share": 3}]
        with Coordinator(models=[model], admin={"api_key": "sesame"}, api_keys=keys) as coordinator:
            coordinator.wait_serving(engine)
            eventually(lambda: coordinator.state(canary) == "serving")
            key = {"x-api-key": "search-key"}
            body = {"model": engine.model, "prompt": "tide " * 100, "max_tokens": 2, "stream": True}
            coordinator.post("/v1/completions", body, key | {"x-request-id": MARKUP})
            for time in ("9:14", "9:15"):
                messages = [{"role": "system", "content": f"It is {time}. {prose(200, 1)}"}]
                coordinator.post(CHAT, {"model": engine.model, "messages": messages, "max_tokens": 2}, key)
            eventually(lambda: coordinator.hits(body))
            browser = playwright.chromium.launch(executable_path=CHROMIUM)
            # The page's figures move every few seconds.
            eventually(lambda: coordinator.admin.get("/status").json()["divergences"], interval_seconds=0.3)
            yield SimpleNamespace(coordinator=coordinator, engines=[engine, canary], body=body, browser=browser)


@pytest.fixture
def page(fleet):
    """No test may raise an error in the page, get markup into it, or have it fetch from elsewhere."""
    page, fetched, errors = fleet.browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert (errors, page.locator("#injected").count()) == ([], 0)
    assert all(url.startswith((fleet.coordinator.admin_url, "data:")) and "pasted" not in url for url in fetched)
    page.unroute_all(behavior="ignoreErrors")
    page.close()


def sign_in(page, fleet):
    page.add_init_script("sessionStorage.setItem('key', 'sesame')")
    page.goto(fleet.coordinator.admin_url)
    expect(page.locator("#ranks tbody tr")).to_have_count(3)


class MadeUp:
    """Answers the page's polls from `status`, and makes it poll at once, so that nothing waits."""

    def __init__(self, page, status):
        self.page, self.status, self.stalls = page, status, False
        page.route("**/status", lambda route: None if self.stalls else route.fulfill(json=self.status))

    def refresh(self, **changes):
        self.status |= changes
        self.page.evaluate("document.getElementById('key').value = 'sesame'")
        self.page.evaluate("document.getElementById('login').onsubmit(new Event('submit'))")

    def arrives(self, name, **fields):
        requests = self.status["requests"]
        self.refresh(requests=[requests[-1] | {"request_id": name, "prompt_tokens": 1726} | fields, *requests])
        return self.page.locator("#requests tr", has_text=name)


@pytest.fixture
def made_up(page, fleet):
    made_up = MadeUp(page, fleet.coordinator.admin.get("/status").json())
    sign_in(page, fleet)
    return made_up


def test_an_operator_signs_in_and_explains_requests(page, fleet):
    page.goto(fleet.coordinator.admin_url)
    expect(page.locator("#summary")).to_contain_text("admin key is needed")
    page.fill("#key", "“sesame”")
    page.click("#login button")
    assert page.evaluate("sessionStorage.length") == 0, "a key that no header can carry would lock this tab out"
    page.fill("#key", " sesame ")
    page.click("#login button")
    expect(page.locator("#summary")).to_contain_text("Ready")

    page.locator("#requests button").last.click()
    expect(page.locator("#question")).to_have_value(MARKUP)
    expect(page.locator("#explanation")).to_contain_text("Miss cause: new prefix")
    for question, answer in [
        (json.dumps(fleet.body), "cache hit"),
        (json.dumps(fleet.body | {"max_tokens": 10**6}), "do not fit"),
        ("{nonsense", "not valid JSON"),
        ("a pasted prompt", "neither a JSON body nor a request id"),
    ]:
        page.fill("#question", question)
        page.click("#explain button")
        expect(page.locator("#explanation")).to_contain_text(answer)


def test_a_request_is_described_by_what_became_of_it(made_up):
    attempt = made_up.status["requests"][0]["attempts"][0]
    hit = {"reason": "cache_hit", "predicted_cached_tokens": 1700, "reported_cached_tokens": None}
    expect(made_up.arrives("x" * 100, **hit | {"reported_cached_tokens": 32})).to_contain_text("2% cached")
    expect(retried := made_up.arrives("second-try", **hit, attempts=[attempt] * 2)).to_contain_text("retried once")
    assert "1,700" not in retried.inner_text() and "cached" not in retried.inner_text()
    expect(made_up.arrives("bad-request", **hit, status=400)).to_contain_text("refused by the engine")


def test_a_refresh_keeps_the_focus_and_the_selection(page, made_up):
    (button := made_up.arrives("focused").locator("button")).focus()
    expect(made_up.arrives("newer")).to_be_visible()
    expect(button).to_be_focused(timeout=1000)
    page.locator("#ranks tbody td").first.select_text()
    selected = page.evaluate("String(getSelection())")
    made_up.status["instances"].reverse()
    expect(made_up.arrives("newest")).to_be_visible()
    assert page.evaluate("String(getSelection())") == selected != ""


def test_the_headline_names_its_period_and_the_busiest_rank_can_be_found(page, made_up):
    point = dict.fromkeys(("reported_hit_rate", "mean_first_token_seconds", "p90_first_token_seconds"))
    point |= {"time": 1, "requests_per_second": 1, "predicted_hit_rate": 0.9}
    made_up.refresh(history=[point | {"predicted_hit_rate": 0.1}], recent=point, recent_seconds=300)
    expect(page.locator("#hit-rate .legend span")).to_have_text(["last 5 min:", "not reported", "predicted 90%"])
    for share in made_up.status["rank_shares"]:
        share["open_time"] = 0.9 if share["dp_rank"] else 0.05
    made_up.refresh(troubles=[{"summary": "other is not served", "detail": "Requests for other fail."}])
    expect(page.locator("#summary")).to_have_text("Degraded: other is not served")
    expect(page.locator("#ranks tbody tr").first).to_contain_text("rank 0")
    page.get_by_role("button", name="Share of load").click()
    expect(page.locator("#ranks tbody tr").first).to_contain_text("rank 1")


def test_a_stalled_poll_marks_the_page_as_out_of_date_until_one_is_answered(page, made_up):
    page.evaluate("window.real = AbortSignal.timeout; AbortSignal.timeout = (ms) => real(ms / 20); null")
    made_up.stalls = True
    made_up.refresh()
    expect(page.locator("#summary")).to_contain_text("the coordinator does not answer")
    expect(page.locator("main")).to_have_class("stale")
    page.evaluate("AbortSignal.timeout = real; null")
    made_up.stalls = False
    made_up.refresh()
    expect(page.locator("#summary")).to_have_text("Ready")


def test_teams_canaries_and_divergence_come_from_real_traffic(page, fleet):
    sign_in(page, fleet)
    expect(page.locator("#divergences tbody td")).to_contain_text(["search", "the system prompt", "1"])
    expect(page.locator("#misses")).to_contain_text("diverged: Prompts repeat earlier ones")
    expect(page.locator("#requests tbody tr").first).to_contain_text("diverged (system)")
    expect(page.locator("#first-token svg path")).to_have_count(2)
    expect(page.locator("#queues tbody td").first).to_have_text(fleet.body["model"])
    expect(page.locator("#teams tbody td").first).to_have_text("search")
    expect(page.locator("#teams tbody td").nth(8)).to_have_text("6")
    canary, others = (page.locator("#canaries tbody tr").nth(row).locator("td") for row in (0, 1))
    expect(canary).to_contain_text([fleet.engines[1].id, "0.1%", f"release={MARKUP}"])
    expect(others).to_contain_text(["all others", "99.9%", "100%"])


def test_a_teams_open_request_is_shown_with_its_share(page, fleet):
    fleet.engines[0].script(Fault(hold_at=1))
    call = fleet.coordinator.open("/v1/completions", fleet.body, {"x-api-key": "search-key"}).first_token()
    sign_in(page, fleet)
    expect(page.locator("#teams tbody td:nth-child(-n+6)")).to_have_text(["search", "0", "–", "1", "0", "3"])
    expect(page.locator("#queues tbody td").last).to_have_text("1")
    fleet.engines[0].release()
    call.finish()


def test_at_360_px_nothing_overflows_names_stay_in_view_and_text_has_contrast(page, made_up):
    page.set_viewport_size({"width": 360, "height": 700})
    made_up.status["instances"][0] |= {"id": "a-long-pod-name-" * 5, "state": "draining", "drain_seconds_left": 41.5}
    team = {"team": "a-long-team-name-" * 5, "queued": 7, "refusals": {"queue_full": 3}}
    made_up.refresh(teams=[each | team for each in made_up.status.get("teams", ())])
    expect(made_up.arrives("x" * 100)).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("#ranks")).to_contain_text("draining, 42 s left")
    expect(page.locator("#teams")).to_contain_text("3 queue full")
    for part in ("ranks", "teams", "canaries", "requests"):
        assert page.evaluate(f"(document.getElementById('{part}').scrollBy(500, 0), {part}.scrollLeft)") > 0
        assert 0 <= page.locator(f"#{part} tbody td").first.bounding_box()["x"] < 60
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5, scheme


def test_a_held_model_is_named(page, fleet):
    model, admin = fleet.body["model"], fleet.coordinator.admin
    admin.post(f"/models/{model}/hold").raise_for_status()
    sign_in(page, fleet)
    expect(page.locator("#summary")).to_contain_text(f"{model} is held")
    expect(page.locator("#problems")).to_contain_text(f"POST /models/{model}/resume")
    admin.post(f"/models/{model}/resume").raise_for_status()


def test_dead_engines_are_named(page, fleet):
    sign_in(page, fleet)
    for engine in fleet.engines:
        engine.kill()
    expect(page.locator("#summary")).to_contain_text("Not ready")
    expect(page.locator("#problems")).to_contain_text(fleet.engines[0].id)
