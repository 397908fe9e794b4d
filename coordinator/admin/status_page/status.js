// Everything from the server is inserted as text, never as markup: ids and names come from clients and engines.

const REFRESH_MS = 2000;
const STATUS_TIMEOUT_MS = 6000;
const EXPLAIN_TIMEOUT_MS = 60000;
const SVG = "http://www.w3.org/2000/svg";
const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
const styled = (kind, text) => html("span", { class: kind }, text);

const known = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const count = known((value) => value.toLocaleString("en"));
const percent = known((value) => `${Math.round(value * 100)}%`);
const duration = known((seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`));
const words = known((name) => name.replaceAll("_", " "));
const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
const note = (text) => html("p", { class: "dim" }, text);
const bar = (share, label) => html("span", {}, html("progress", { value: share }), label);

let latest = null;
let latestAt = null;
let sortedBy = null;

// Changes only what differs, so that focus and scroll positions survive a refresh. Rows are matched by their key.
function patch(parent, wanted) {
  const old = [...parent.childNodes];
  const keyed = new Map(old.map((node) => [node.dataset?.key, node]));
  const kept = wanted.map((node, index) => {
    const key = node.dataset?.key;
    const twin = key ? keyed.get(key) : old[index];
    keyed.delete(key);
    if (twin?.nodeName !== node.nodeName || twin.dataset?.key !== key) return node;
    if (node.nodeType === Node.TEXT_NODE) {
      if (twin.data !== node.data) twin.data = node.data;
      return twin;
    }
    for (const name of twin.getAttributeNames()) if (!node.hasAttribute(name)) twin.removeAttribute(name);
    for (const { name, value } of node.attributes) twin.setAttribute(name, value);
    patch(twin, [...node.childNodes]);
    return twin;
  });
  const staying = new Set(kept);
  for (const node of old) if (!staying.has(node)) node.remove();
  kept.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

// A part is left as it is while text in it is selected, or if the row with the focus would go.
function update(target, ...nodes) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(target);
  const row = target.contains(document.activeElement) && document.activeElement.closest("[data-key]");
  const rows = row ? nodes.flatMap((node) => [...node.querySelectorAll("[data-key]")]) : [];
  const held = selected || Boolean(row && !rows.some((each) => each.dataset.key === row.dataset.key));
  target.classList.toggle("held", held);
  if (!held) patch(target, nodes);
}

function table(headings, rows, whenEmpty, keys = []) {
  if (!rows.length) return note(whenEmpty);
  const head = html("tr", {}, ...headings.map((each) => (each.nodeName ? each : html("th", {}, each))));
  const line = (cells, index) =>
    html("tr", keys[index] ? { "data-key": keys[index] } : {}, ...cells.map((cell) => html("td", {}, cell)));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows.map(line)));
}

function period(status) {
  const seconds = Math.round(status.recent_seconds);
  return seconds < 90 ? `last ${seconds} s` : `last ${Math.round(seconds / 60)} min`;
}

function chart(target, status, series, format, ceiling) {
  const points = status.history;
  const values = points.flatMap((point) => series.map(([key]) => point[key])).filter((value) => value !== null);
  if (!values.length) return update(target, note("Nothing observed in the last half hour."));
  const [width, height, left, top, bottom] = [target.clientWidth, 130, 52, 8, 110];
  const most = ceiling ?? Math.max(...values, 0.001) * 1.1;
  const end = points.at(-1).time;
  const start = Math.min(points[0].time, end - 30);
  const x = (time) => left + ((width - left - 4) * (time - start)) / (end - start);
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const grid = [0, most / 2, most].flatMap((value) => [
    svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const times = [
    svg("text", { x: left, y: height - 4 }, clock(start)),
    svg("text", { x: width, y: height - 4, "text-anchor": "end" }, clock(end)),
  ];
  const lines = series.map(([key, , kind]) => {
    const steps = points.map((point, index) => {
      if (point[key] === null) return "";
      const joined = index > 0 && points[index - 1][key] !== null;
      return `${joined ? "L" : "M"}${x(point.time)},${y(point[key])}h0.1`;
    });
    return svg("path", { class: kind, d: steps.join("") });
  });
  const figures = series.map(([key, label, kind, whenUnknown]) =>
    styled(kind, status.recent[key] === null ? whenUnknown : `${label} ${format(status.recent[key])}`),
  );
  const idle = series.every(([key]) => status.recent[key] === null);
  const legend = [styled("dim", `${period(status)}:`), ...(idle ? [styled("dim", "nothing observed")] : figures)];
  update(target, html("p", { class: "legend" }, ...legend), svg("svg", { height }, ...grid, ...times, ...lines));
}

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

const stateOf = (state) =>
  styled({ serving: "good", cordoned: "dim", draining: "dim", sleeping: "dim" }[state] ?? "bad", state);
const shareBar = (share) => (share === null || share === undefined ? "–" : bar(share, percent(share)));
const cachedTokens = ({ stream }) => (stream?.blocks.npu ?? 0) * (stream?.block_size ?? 0);
const cacheFill = (row) => (row.instance.capacity_tokens ? cachedTokens(row) / row.instance.capacity_tokens : null);
const rankName = (instance, rank) => (rank === undefined ? instance : `${instance} rank ${rank}`);

function streamState({ instance, stream }) {
  const state = stream?.state ?? "unknown";
  return styled(state === "live" ? "good" : instance.role === "decode" ? "dim" : "bad", state);
}

// Each column has a heading, its cell, and if it can be sorted, the number to sort by.
const RANK_COLUMNS = [
  ["Rank", (row) => html("span", {}, rankName(row.instance.id, row.dp_rank))],
  ["State", (row) => stateOf(row.available === false ? "tripped" : row.instance.state)],
  ["Share of load", (row) => shareBar(row.share?.open_time), (row) => row.share?.open_time],
  ["Share of requests", (row) => percent(row.share?.requests), (row) => row.share?.requests],
  ["In flight", (row) => count(row.load?.in_flight), (row) => row.load?.in_flight],
  ["Queued", (row) => count(row.load?.queued), (row) => row.load?.queued],
  ["Backlog", (row) => duration(row.load?.backlog_seconds), (row) => row.load?.backlog_seconds],
  ["Cache fill", (row) => (cacheFill(row) === null ? `${count(cachedTokens(row))} tokens` : shareBar(cacheFill(row))),
    cacheFill],
  ["Model", (row) => row.instance.model ?? "–"],
  ["Role", (row) => row.instance.role ?? "–"],
  ["Events", streamState],
  ["Gaps / restarts / drift", ({ stream }) => (stream ? `${stream.gaps} / ${stream.restarts} / ${stream.drift_blocks}` : "–")],
];

function rankTable(status) {
  const shares = new Map(status.rank_shares.map((share) => [rankName(share.instance, share.dp_rank), share]));
  const rows = status.instances.flatMap((instance) =>
    (instance.ranks.length ? instance.ranks : [{}]).map((rank) => (
      { ...rank, instance, share: shares.get(rankName(instance.id, rank.dp_rank)) }
    )),
  );
  const order = RANK_COLUMNS.find(([heading]) => heading === sortedBy)?.[2];
  if (order) rows.sort((one, other) => (order(other) ?? -1) - (order(one) ?? -1));
  const headings = RANK_COLUMNS.map(([heading, , sortable]) => {
    const sorted = heading === sortedBy ? { "aria-sort": "descending" } : {};
    return sortable ? html("th", sorted, html("button", { "data-sort": heading }, heading)) : heading;
  });
  const cells = rows.map((row) => RANK_COLUMNS.map(([, cell]) => cell(row)));
  const caption = `Shares are among a model's ranks of one role, in the ${period(status)}. Load is the time that requests were open.`;
  return [table(headings, cells, "No instances."), note(caption)];
}

// The engine's own count comes first. After a retry, the prediction may be that of a rank that did not serve.
function outcome(request) {
  if (request.status >= 400) {
    const who = request.status === 499 ? "not finished" : request.status < 500 ? "refused" : "failed";
    return styled("bad", request.error ? `${who}: ${words(request.error)}` : `${who} by the engine`);
  }
  const retries = Math.max(request.attempts.length - 1, 0);
  const reported = request.reported_cached_tokens;
  const cached = reported ?? (retries ? null : request.predicted_cached_tokens);
  const parts = retries ? [`retried ${retries === 1 ? "once" : `${retries} times`}`] : [];
  if (cached !== null && request.prompt_tokens) {
    parts.push(`${percent(cached / request.prompt_tokens)} cached${reported === null ? " (predicted)" : ""}`);
  }
  if (request.reason && !["cache_hit", "cold"].includes(request.reason)) parts.push(words(request.reason));
  return styled(retries ? "warn" : "", parts.join(", ") || "–");
}

const REQUEST_HEADINGS = [
  "Request", "Time", "Status", "Outcome", "Placed on", "Prompt", "Predicted hit", "Reported hit", "Miss cause",
];

function requestRow(request) {
  const attempt = request.attempts.at(-1);
  return [
    html("button", { class: "link", "data-request": request.request_id }, request.request_id),
    clock(request.started_at),
    request.status === null ? request.phase : styled(request.status < 400 ? "good" : "bad", request.status),
    outcome(request),
    attempt ? rankName(attempt.instance, attempt.dp_rank) : "–",
    count(request.prompt_tokens),
    count(request.attempts.length > 1 ? null : request.predicted_cached_tokens),
    count(request.reported_cached_tokens),
    words(request.miss_cause),
  ];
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
  const causes = Object.entries(status.misses).concat(Object.entries(status.fallbacks).filter(([, times]) => times));
  const most = Math.max(...causes.map(([, times]) => times), 1);
  const causeRows = causes.map(([cause, times]) => [words(cause), bar(times / most, count(times))]);
  update($("misses"), table(["Cause", "Since the start"], causeRows, "No requests yet."));
  update($("ranks"), ...rankTable(status));
  const keys = status.requests.map((request) => `${request.started_at} ${request.request_id}`);
  update($("requests"), table(REQUEST_HEADINGS, status.requests.map(requestRow), "No requests yet.", keys));
  const model = status.instances[0]?.model;
  if (model) $("question").placeholder ||= JSON.stringify({ model, messages: [{ role: "user", content: "Hello" }] });
}

async function call(path, timeoutMs, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key ? { authorization: `Bearer ${key}` } : {}) };
  const reply = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(timeoutMs) });
  $("login").hidden = reply.status !== 401;
  if (reply.status === 401) throw new Error(key ? "that key is wrong" : "the admin key is needed");
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error.message);
  return answer;
}

function explanation(answer) {
  const chosen = answer.chosen ?? answer.attempts.at(-1);
  const served = chosen && rankName(chosen.instance, chosen.dp_rank);
  const cached = answer.candidates.find((each) => rankName(each.instance, each.dp_rank) === served)?.cached_tokens ?? 0;
  const result = answer.attempts ? outcome(answer).textContent : `${words(answer.reason)}, ${count(cached)} cached`;
  const lines = [`${served ?? "Not placed"}: ${result}; ${count(answer.prompt_tokens)} prompt tokens.`];
  if (answer.decode) lines.push(`Decode: ${rankName(answer.decode.instance, answer.decode.dp_rank)}.`);
  if (chosen?.decode_instance) lines.push(`Decode: ${rankName(chosen.decode_instance, chosen.decode_dp_rank)}.`);
  const context = latest?.instances.find((instance) => instance.id === chosen?.instance)?.max_model_len;
  if (context && answer.prompt_tokens >= context) {
    lines.push(styled("bad", `The prompt does not fit this instance's context of ${count(context)} tokens.`));
  }
  if (answer.miss_cause) lines.push(`Miss cause: ${words(answer.miss_cause)}.`);
  if (answer.fallback) lines.push(`Not tokenized: ${answer.fallback.detail}.`);
  if (answer.divergence) {
    const { position, message_index, role, lost_tokens } = answer.divergence;
    const where = message_index === null ? role : `message ${message_index} (${role})`;
    const loss = `which loses ${count(lost_tokens)} tokens`;
    lines.push(`It departs from a recent prompt at token ${count(position)}, in ${where}, ${loss}.`);
  }
  const phases = Object.entries(answer.seconds ?? {}).map(([phase, seconds]) => `${phase} ${duration(seconds)}`);
  lines.push(phases.join(", "), ...(answer.attempts ?? []).map((attempt) => attempt.error));
  const rows = answer.candidates.map((each) => [
    each.instance,
    each.dp_rank,
    count(each.cached_tokens) + (each.approximate ? " (approximate)" : ""),
    each.in_flight,
    duration(each.cost_seconds),
  ]);
  const candidates = table(["Candidate", "Rank", "Cached tokens", "In flight", "Cost"], rows, "");
  return [...lines.filter(Boolean).map((line) => html("p", {}, line)), candidates];
}

async function refresh() {
  try {
    latest = await call("status", STATUS_TIMEOUT_MS);
    latestAt = Date.now() / 1000;
    show(latest);
    document.querySelector("main").classList.remove("stale");
  } catch (error) {
    const why = error.name === "TimeoutError" ? "the coordinator does not answer" : error.message;
    patch($("summary"), [styled("bad", `No status${latestAt ? ` since ${clock(latestAt)}` : ""}: ${why}`)]);
    document.querySelector("main").classList.add("stale");
  }
}

// A URL ends up in proxies' logs, so text that may be a pasted prompt is never put into one.
function ask(question) {
  const isListed = latest?.requests.some((request) => request.request_id === question);
  if (isListed || /^[\w.:@/+=-]{1,128}$/.test(question)) {
    return call(`requests/${encodeURIComponent(question)}`, EXPLAIN_TIMEOUT_MS);
  }
  if (question.startsWith("{")) return call("explain", EXPLAIN_TIMEOUT_MS, { method: "POST", body: question });
  throw new Error("That is neither a JSON body nor a request id.");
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
  sortedBy = sortedBy === target.dataset.sort ? null : target.dataset.sort;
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
