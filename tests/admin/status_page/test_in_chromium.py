import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from coordinator.demo.launch import Server
from tests.support.client import CHAT, prose
from tests.support.exchange import Fault
from tests.support.serving import Coordinator, model_of
from tests.support.vllm import Vllm
from tests.support.waiting import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x id=injected>"
TEAM, KEY = {"name": "search", "key": "search-key"}, {"x-api-key": "search-key"}
HIT = {"reason": "cache_hit", "predicted_cached_tokens": 1700, "reported_cached_tokens": None}
NARROW = {"width": 360, "height": 700}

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
    """Two ranks, after a team has sent one prompt and then two chats that start with the time."""
    expect.set_options(timeout=30_000)
    with Vllm(smol_tokenizer, dp_size=2) as engine, sync_playwright() as playwright:
        settings = {"models": [model_of(engine)], "admin": {"api_key": "sesame"}, "api_keys": [TEAM]}
        with Coordinator(**settings) as coordinator:
            coordinator.wait_serving(engine)
            body = {"model": engine.model, "prompt": "tide " * 100, "max_tokens": 2, "stream": True}
            coordinator.post("/v1/completions", body, KEY | {"x-request-id": MARKUP})
            for time in ("9:14", "9:15"):
                messages = [{"role": "system", "content": f"It is {time}. {prose(200, 1)}"}]
                coordinator.post(CHAT, {"model": engine.model, "messages": messages, "max_tokens": 2}, KEY)
            eventually(lambda: coordinator.hits(body))
            browser = playwright.chromium.launch(executable_path=CHROMIUM)
            # The page's figures move every few seconds.
            eventually(lambda: sum(coordinator.admin.get("/status").json()["misses"].values()) == 3, 30, 0.3)
            yield SimpleNamespace(coordinator=coordinator, engine=engine, body=body, browser=browser)


@pytest.fixture
def reload(fleet):
    """reload(**sections) holds until the test ends."""
    yield fleet.coordinator.reload
    fleet.coordinator.reload()
    eventually(lambda: len(fleet.coordinator.instances()) == 1)


@pytest.fixture
def canary(fleet, reload):
    with Vllm(fleet.engine.tokenizer) as canary:
        model = model_of(fleet.engine)
        model["instances"].append(canary.config(traffic_share=0.001, labels={"release": MARKUP}))
        reload(models=[model])
        eventually(lambda: fleet.coordinator.state(canary) == "serving")
        yield canary


@pytest.fixture
def page(fleet):
    """No test may raise an error in the page, get markup into it, or have it fetch from elsewhere."""
    page, fetched, errors = fleet.browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert (errors, page.locator("#injected").count()) == ([], 0)
    assert all(url.startswith((fleet.coordinator.admin_url, "data:")) for url in fetched)
    page.unroute_all(behavior="ignoreErrors")
    page.close()


def sign_in(page, fleet):
    page.add_init_script("sessionStorage.setItem('key', 'sesame')")
    page.goto(fleet.coordinator.admin_url)
    expect(page.locator("#ranks")).to_contain_text(fleet.engine.id)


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


def explain(page, question):
    page.fill("#question", question)
    page.click("#explain button")
    return expect(page.locator("#explanation"))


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
    explain(page, json.dumps(fleet.body | {"prompt": fleet.body["prompt"] * 10})).to_contain_text("10% cached")
    explain(page, "😀" * 200).to_contain_text("neither a JSON body")
    explain(page, "{nonsense").to_contain_text("not valid JSON")
    explain(page, json.dumps(fleet.body | {"max_tokens": 10**6})).to_contain_text("do not fit")


def test_an_explanation_names_the_decode_rank(page, fleet):
    answer = fleet.coordinator.explain(fleet.body) | {"decode": {"instance": "decoder", "dp_rank": 3}}
    page.route("**/explain", lambda route: route.fulfill(json=answer))
    sign_in(page, fleet)
    explain(page, "{}").to_contain_text("Decode: decoder rank 3")


@pytest.mark.parametrize("text", ["a pasted prompt", "sk-pasted-key"])
def test_what_is_pasted_never_goes_into_a_url(page, fleet, text):
    sign_in(page, fleet)
    with page.expect_request(lambda request: not request.url.endswith("/status")) as asked:
        answer = explain(page, text)
    assert "pasted" not in asked.value.url
    answer.to_contain_text("neither a JSON body nor the id of a recent request")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [({"reported_cached_tokens": 32}, "2% cached"), ({"status": 400}, "refused by the engine")],
    ids=["small hit", "refused"],
)
def test_a_request_is_described_by_what_became_of_it(made_up, fields, shown):
    expect(made_up.arrives("this-one", **HIT | fields)).to_contain_text(shown)


def test_a_retried_request_does_not_claim_the_first_ranks_hit(made_up):
    retried = made_up.arrives("second-try", **HIT, attempts=made_up.status["requests"][0]["attempts"] * 2)
    text = retried.inner_text()
    assert "retried once" in text and "1,700" not in text and "cached" not in text


def test_a_long_id_is_shown_whole(made_up):
    made_up.arrives("x" * 100)
    expect(made_up.page.locator("#requests button").first).to_have_text("x" * 100)


def test_a_refresh_keeps_the_focus(made_up):
    (button := made_up.arrives("focused").locator("button")).focus()
    expect(made_up.arrives("newer")).to_be_visible()
    expect(button).to_be_focused(timeout=1000)


def test_a_refresh_keeps_the_selection(page, made_up):
    page.locator("#ranks tbody td").first.select_text()
    selected = page.evaluate("String(getSelection())")
    made_up.status["instances"][0]["id"] = "another"
    expect(made_up.arrives("newest")).to_be_visible()
    assert page.evaluate("String(getSelection())") == selected != ""


def test_the_headline_is_for_a_named_period_and_says_what_is_not_reported(page, made_up):
    point = dict.fromkeys(("reported_hit_rate", "mean_first_token_seconds", "p90_first_token_seconds"))
    point |= {"time": 1, "requests_per_second": 1, "predicted_hit_rate": 0.9}
    made_up.refresh(history=[point | {"predicted_hit_rate": 0.1}], recent=point, recent_seconds=300)
    expect(page.locator("#hit-rate .legend span")).to_have_text(["last 5 min:", "not reported", "predicted 90%"])


def test_the_busiest_rank_can_be_found(page, made_up):
    expect(page.locator("#ranks thead")).to_contain_text("Share of load")
    for share in made_up.status["rank_shares"]:
        share["open_time"] = 0.9 if share["dp_rank"] else 0.05
    made_up.refresh()
    expect(page.locator("#ranks tbody tr").first).to_contain_text("rank 0")
    page.get_by_role("button", name="Share of load").click()
    expect(page.locator("#ranks tbody tr").first).to_contain_text("rank 1")


def test_a_stalled_poll_marks_the_page_as_out_of_date_until_one_is_answered(page, made_up):
    page.evaluate("window.real = AbortSignal.timeout; AbortSignal.timeout = (ms) => real((window.ms = ms) / 20); null")
    made_up.stalls = True
    made_up.refresh()
    assert page.evaluate("ms") <= 10_000, "a frozen coordinator would look live for this long"
    expect(page.locator("#summary")).to_contain_text("the coordinator does not answer")
    expect(page.locator("main")).to_have_class("stale")
    page.evaluate("AbortSignal.timeout = real; null")
    made_up.stalls = False
    made_up.refresh()
    expect(page.locator("#summary")).to_have_text("Ready")


def test_a_dead_coordinator_and_a_proxys_error_page_are_told_in_words(page, made_up):
    page.route("**/status", lambda route: route.abort())
    made_up.refresh()
    expect(page.locator("#summary")).to_contain_text("the coordinator does not answer")
    page.route("**/status", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    made_up.refresh()
    expect(page.locator("#summary")).to_contain_text("no usable answer (HTTP 502)")


def test_teams_and_divergence_come_from_real_traffic(page, fleet):
    sign_in(page, fleet)
    expect(page.locator("#misses")).to_contain_text("diverged: Prompts repeat earlier ones")
    expect(page.locator("#divergences tbody td")).to_contain_text(["search", "the system prompt", "1"])
    expect(page.locator("#requests tbody tr").first).to_contain_text("diverged (system)")
    expect(page.locator("#first-token svg path")).to_have_count(2)
    expect(page.locator("#queues tbody td").first).to_have_text(fleet.body["model"])
    expect(page.locator("#teams tbody td").first).to_have_text("search")
    expect(page.locator("#teams tbody td").nth(8)).to_have_text("6")


def test_a_canary_is_shown_beside_the_others_also_at_360_px(page, fleet, canary):
    page.set_viewport_size(NARROW)
    sign_in(page, fleet)
    own, others = (page.locator("#canaries tbody tr").nth(row).locator("td") for row in (0, 1))
    expect(own).to_contain_text([canary.id, "0.1%", f"release={MARKUP}"])
    expect(others).to_contain_text(["all others", "99.9%", "100%"])
    assert page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
    assert_name_stays_in_view(page, "canaries")


def test_a_teams_open_request_is_shown_with_its_share(page, fleet, reload):
    reload(api_keys=[TEAM | {"share": 3}])
    fleet.coordinator.sync(fleet.engine.id)
    fleet.engine.script(Fault(hold_at=1))
    call = fleet.coordinator.open("/v1/completions", fleet.body, KEY).first_token()
    sign_in(page, fleet)
    expect(page.locator("#teams tbody td:nth-child(-n+6)")).to_have_text(["search", "0", "–", "1", "0", "3"])
    expect(page.locator("#queues tbody td").last).to_have_text("1")
    fleet.engine.release()
    call.finish()


@pytest.fixture
def narrow(page, made_up):
    """The page at 360 px, with long names everywhere."""
    page.set_viewport_size(NARROW)
    made_up.status["instances"][0] |= {"id": "a-long-pod-name-" * 5, "state": "draining", "drain_seconds_left": 41.5}
    team = {"team": "a-long-team-name-" * 5, "queued": 7, "refusals": {"queue_full": 3}}
    made_up.refresh(teams=[each | team for each in made_up.status.get("teams", ())])
    made_up.arrives("x" * 100)
    expect(page.locator("#requests button").first).to_contain_text("xxx")
    return page


def assert_name_stays_in_view(page, part):
    assert page.evaluate(f"(document.getElementById('{part}').scrollBy(500, 0), {part}.scrollLeft)") > 0
    assert 0 <= page.locator(f"#{part} tbody td").first.bounding_box()["x"] < 60, part


def test_at_360_px_nothing_overflows(narrow):
    assert narrow.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
    expect(narrow.locator("#ranks")).to_contain_text("draining, 42 s left")
    expect(narrow.locator("#teams")).to_contain_text("3 queue full")


def test_at_360_px_names_stay_in_view(narrow):
    for part in ("ranks", "teams", "requests"):
        assert_name_stays_in_view(narrow, part)


def test_all_text_has_contrast(narrow):
    for scheme in ("dark", "light"):
        narrow.emulate_media(color_scheme=scheme)
        assert narrow.evaluate(LOWEST_CONTRAST) >= 4.5, scheme


def test_a_held_model_is_named(page, fleet):
    model, admin = fleet.body["model"], fleet.coordinator.admin
    admin.post(f"/models/{model}/hold").raise_for_status()
    sign_in(page, fleet)
    expect(page.locator("#summary")).to_contain_text(f"{model} is held")
    expect(page.locator("#problems")).to_contain_text(f"POST /models/{model}/resume")
    admin.post(f"/models/{model}/resume").raise_for_status()


class TestOnceTheOnlyWorkerOfAModelIsKilled:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def worker_id(cls, fleet):
        coordinator, tokenizer = fleet.coordinator, fleet.engine.tokenizer
        coordinator.reload(models=[model_of(fleet.engine), {"name": "other", "tokenizer": tokenizer}])
        flags = ["--model", tokenizer, "--served-model-name", "other", "--backend", "timed"]
        flags += ["--coordinator", coordinator.admin_url]
        with Server.module("engine_adapters.npu_worker", *flags, env={"KV_COORDINATOR_ADMIN_KEY": "sesame"}) as worker:
            eventually(lambda: [each["state"] for each in coordinator.instances()] == ["serving"] * 2, 120)
            name = coordinator.instances()[1]["id"]
            worker.signal_group(signal.SIGKILL)
        eventually(lambda: len(coordinator.instances()) == 1)
        yield name
        coordinator.reload()

    def test_the_header_is_not_ready(self, page, fleet):
        sign_in(page, fleet)
        expect(page.locator("#summary")).to_contain_text("Degraded: other is not served")

    def test_there_is_advice(self, page, fleet):
        sign_in(page, fleet)
        expect(page.locator("#problems")).to_contain_text("Requests for other fail")

    def test_the_worker_does_not_vanish(self, page, fleet, worker_id):
        sign_in(page, fleet)
        expect(page.locator("body")).to_contain_text(worker_id)
        expect(page.locator("#problems")).to_contain_text(f"{worker_id} (other) lost its link")


def test_dead_engines_are_named(page, fleet):
    sign_in(page, fleet)
    fleet.engine.kill()
    expect(page.locator("#summary")).to_contain_text("Not ready")
    expect(page.locator("#problems")).to_contain_text(fleet.engine.id)
