// Everything from the server is inserted as text, never as markup: ids and names come from clients and engines.

const REFRESH_MS = 2000;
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

function table(headings, rows, whenEmpty) {
  if (!rows.length) return note(whenEmpty);
  const line = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const body = html("tbody", {}, ...rows.map((cells) => line("td", cells)));
  return html("table", {}, html("thead", {}, line("th", headings)), body);
}

function chart(target, points, series, format, ceiling) {
  const values = points.flatMap((point) => series.map(([key]) => point[key])).filter((value) => value !== null);
  if (!values.length) return target.replaceChildren(note("Nothing observed in the last half hour."));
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
  const legend = series.map(([key, label, kind]) =>
    styled(kind, `${label} ${format(points.findLast((point) => point[key] !== null)?.[key])}`),
  );
  const plot = svg("svg", { height }, ...grid, ...times, ...lines);
  target.replaceChildren(html("p", { class: "legend" }, ...legend), plot);
}

function problems(status) {
  const down = Object.keys(status.conductors).filter((url) => !status.conductors[url]);
  const found = down.map((url) => `The conductor at ${url} does not answer.`);
  for (const instance of status.instances) {
    found.push(...[instance.error, ...instance.warnings].filter(Boolean).map((text) => `${instance.id}: ${text}`));
    const silent = instance.ranks.filter((rank) => rank.stream?.state === "silent").map((rank) => rank.dp_rank);
    if (silent.length) {
      found.push(`${instance.id}: no events from rank ${silent.join(", ")}; run kv-coordinator doctor.`);
    }
  }
  return found;
}

const RANK_HEADINGS = [
  "Instance", "Rank", "Model", "Role", "State", "In flight", "Queued", "Backlog", "Cache fill", "Events",
  "Gaps / restarts / drift",
];

function rankRows(instance) {
  const stateOf = (state) => styled({ serving: "good", cordoned: "dim", draining: "dim" }[state] ?? "bad", state);
  if (!instance.ranks.length) {
    return [[instance.id, "–", instance.model ?? "–", "–", stateOf(instance.state), ...Array(6).fill("–")]];
  }
  return instance.ranks.map(({ dp_rank, available, stream, load }) => {
    const tokens = (stream?.blocks.npu ?? 0) * (stream?.block_size ?? 0);
    const share = instance.capacity_tokens ? tokens / instance.capacity_tokens : null;
    const health = stream?.state ?? "unknown";
    return [
      instance.id,
      dp_rank,
      instance.model,
      instance.role,
      stateOf(available ? instance.state : "tripped"),
      count(load?.in_flight),
      count(load?.queued),
      duration(load?.backlog_seconds),
      share === null ? `${count(tokens)} tokens` : bar(share, percent(share)),
      styled(health === "live" ? "good" : instance.role === "decode" ? "dim" : "bad", health),
      stream ? `${stream.gaps} / ${stream.restarts} / ${stream.drift_blocks}` : "–",
    ];
  });
}

const REQUEST_HEADINGS = [
  "Time", "Request", "Status", "Placed on", "Reason", "Prompt", "Predicted hit", "Reported hit", "Miss cause",
];

function requestRow(request) {
  const attempt = request.attempts.at(-1);
  const link = html("button", { class: "link", title: request.request_id }, request.request_id.slice(0, 12));
  link.onclick = () => {
    $("question").value = request.request_id;
    $("explain").requestSubmit();
    $("explain").scrollIntoView();
  };
  return [
    clock(request.started_at),
    link,
    request.status === null ? request.phase : styled(request.status < 400 ? "good" : "bad", request.status),
    attempt ? `${attempt.instance} rank ${attempt.dp_rank}` : "–",
    words(request.reason ?? request.error),
    count(request.prompt_tokens),
    count(request.predicted_cached_tokens),
    count(request.reported_cached_tokens),
    words(request.miss_cause),
  ];
}

function show(status) {
  const ranks = status.instances.flatMap(rankRows);
  const rate = status.history.at(-1)?.requests_per_second ?? 0;
  $("summary").replaceChildren(
    status.unready_reason ? styled("bad", `Not ready: ${status.unready_reason}`) : styled("good", "Ready"),
    styled("dim", status.policy),
    styled("dim", `${rate.toFixed(1)} requests a second`),
  );
  const found = problems(status);
  $("problems").hidden = !found.length;
  $("problems").replaceChildren(...found.map((text) => html("li", {}, text)));
  const hits = [["reported_hit_rate", "reported", "first"], ["predicted_hit_rate", "predicted", "second"]];
  chart($("hit-rate"), status.history, hits, percent, 1);
  const waits = [["mean_first_token_seconds", "mean", "first"], ["p90_first_token_seconds", "p90", "second"]];
  chart($("first-token"), status.history, waits, duration);
  const causes = Object.entries(status.misses).concat(Object.entries(status.fallbacks).filter(([, times]) => times));
  const most = Math.max(...causes.map(([, times]) => times), 1);
  const causeRows = causes.map(([cause, times]) => [words(cause), bar(times / most, count(times))]);
  $("misses").replaceChildren(table(["Cause", "Requests since the start"], causeRows, "No requests yet."));
  $("ranks").replaceChildren(table(RANK_HEADINGS, ranks, "No instances."));
  $("requests").replaceChildren(table(REQUEST_HEADINGS, status.requests.map(requestRow), "No requests yet."));
  const model = status.instances[0]?.model;
  if (model) $("question").placeholder ||= JSON.stringify({ model, messages: [{ role: "user", content: "Hello" }] });
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key ? { authorization: `Bearer ${key}` } : {}) };
  const reply = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(60000) });
  $("login").hidden = reply.status !== 401;
  if (reply.status === 401) throw new Error(key ? "that key is wrong" : "the admin key is needed");
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error.message);
  return answer;
}

function explanation(answer) {
  const chosen = answer.chosen ?? answer.attempts.at(-1);
  const size = `${count(answer.prompt_tokens)} prompt tokens`;
  const lines = [chosen && `${chosen.instance} rank ${chosen.dp_rank}: ${words(answer.reason)}; ${size}.`];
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
  if (answer.error) lines.push(`Error: ${words(answer.error)}.`);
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
    show(await call("status"));
    document.querySelector("main").classList.remove("stale");
  } catch (error) {
    $("summary").replaceChildren(styled("bad", `No status: ${error.message}`));
    document.querySelector("main").classList.add("stale");
  }
}

$("explain").onsubmit = async (event) => {
  event.preventDefault();
  const question = $("question").value.trim();
  try {
    const asked = question.startsWith("{")
      ? call("explain", { method: "POST", body: question })
      : call(`requests/${encodeURIComponent(question)}`);
    $("explanation").replaceChildren(...explanation(await asked));
  } catch (error) {
    $("explanation").replaceChildren(styled("bad", error.message));
  }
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
