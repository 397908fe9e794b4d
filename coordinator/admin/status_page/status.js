// Polls /status, shows it, and answers the forms.

import { $, clock, duration, html, patch, percent, period, styled, update } from "./status-elements.js";
import { chart } from "./status-chart.js";
import { showMisses } from "./status-misses.js";
import { rankTable, sortRanksBy } from "./status-ranks.js";
import { explanation, requestTable } from "./status-requests.js";
import { showCanaries, showQueues, showTeams } from "./status-sharing.js";

const REFRESH_MS = 2000;
const STATUS_TIMEOUT_MS = 6000;
const EXPLAIN_TIMEOUT_MS = 60000;
const LONGEST_ID = 128;

let latest = null;
let latestAt = null;

function problems(status) {
  const found = status.troubles.map((trouble) => trouble.detail);
  for (const instance of status.instances) {
    found.push(...instance.warnings.map((text) => `${instance.id}: ${text}`));
    const silent = instance.ranks.filter((rank) => rank.stream?.state === "silent").map((rank) => rank.dp_rank);
    if (silent.length) {
      found.push(`${instance.id}: no events from rank ${silent.join(", ")}; run kv-coordinator doctor.`);
    }
  }
  return found;
}

function headline(status) {
  if (status.unready_reason) return styled("bad", `Not ready: ${status.unready_reason}`);
  const [first, ...others] = status.troubles;
  if (!first) return styled("good", "Ready");
  return styled("bad", `Degraded: ${first.summary}${others.length ? `, and ${others.length} more below` : ""}`);
}

function show(status) {
  patch($("summary"), [headline(status)]);
  const rate = status.recent ? `, ${status.recent.requests_per_second.toFixed(1)} requests a second (${period(status)})` : "";
  update($("traffic"), html("span", {}, status.policy + rate));
  const found = problems(status);
  $("problems").hidden = !found.length;
  update($("problems"), ...found.map((text) => html("li", {}, text)));
  const hits = [
    ["reported_hit_rate", "reported", "first", "not reported"],
    ["predicted_hit_rate", "predicted", "second", "not predicted"],
  ];
  chart($("hit-rate"), status, hits, percent, 1);
  const waits = [["mean_first_token_seconds", "mean", "first", ""], ["p90_first_token_seconds", "p90", "second", ""]];
  chart($("first-token"), status, waits, duration);
  for (const showPart of [showMisses, showQueues, showTeams, showCanaries]) showPart(status);
  update($("ranks"), ...rankTable(status));
  update($("requests"), requestTable(status));
  const model = status.instances[0]?.model;
  if (model) $("question").placeholder ||= JSON.stringify({ model, messages: [{ role: "user", content: "Hello" }] });
}

async function call(path, timeoutMs, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key ? { authorization: `Bearer ${key}` } : {}) };
  const reply = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(timeoutMs) }).catch(() => null);
  if (!reply) throw new Error("the coordinator does not answer");
  $("login").hidden = reply.status !== 401;
  if (reply.status === 401) throw new Error(key ? "that key is wrong" : "the admin key is needed");
  // A proxy in between may answer with a page of its own.
  const answer = await reply.json().catch(() => null);
  if (!reply.ok || !answer) throw new Error(answer?.error?.message ?? `no usable answer (HTTP ${reply.status})`);
  return answer;
}

async function refresh() {
  try {
    latest = await call("status", STATUS_TIMEOUT_MS);
    latestAt = Date.now() / 1000;
    show(latest);
    document.querySelector("main").classList.remove("stale");
  } catch (error) {
    patch($("summary"), [styled("bad", `No status${latestAt ? ` since ${clock(latestAt)}` : ""}: ${error.message}`)]);
    document.querySelector("main").classList.add("stale");
  }
}

// A URL ends up in proxies' logs, so what was typed is never put into one: it may be a pasted prompt or a key.
function ask(question) {
  const isListed = latest?.requests.some((request) => request.request_id === question);
  const [path, body] = question.startsWith("{") && !isListed
    ? ["explain", question]
    : ["status/request", JSON.stringify({ request_id: [...question].slice(0, LONGEST_ID + 1).join("") })];
  return call(path, EXPLAIN_TIMEOUT_MS, { method: "POST", body });
}

$("explain").onsubmit = async (event) => {
  event.preventDefault();
  try {
    $("explanation").replaceChildren(...explanation(await ask($("question").value.trim())));
  } catch (error) {
    $("explanation").replaceChildren(styled("bad", error.message));
  }
};

$("requests").onclick = ({ target }) => {
  if (!target.dataset.request) return;
  $("question").value = target.dataset.request;
  $("explain").requestSubmit();
  $("explanation").focus();
};

$("ranks").onclick = ({ target }) => {
  if (!target.dataset.sort) return;
  sortRanksBy(target.dataset.sort);
  patch($("ranks"), rankTable(latest));
};

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  refresh();
};

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
