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

        engine.kill()
        expect(page.locator("#summary")).to_contain_text("Not ready")
        expect(page.locator("#problems")).to_contain_text(engine.id)
        assert page.locator("#injected").count() == 0
        assert not errors
        assert all(url.startswith((coordinator.admin_url, "data:")) for url in fetched)
