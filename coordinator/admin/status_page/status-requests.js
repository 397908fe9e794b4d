// Recent requests, and the explanation of one.

import { clock, count, duration, html, percent, rankName, styled, table, words } from "./status-elements.js";
import { partName } from "./status-misses.js";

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
  "Request", "Time", "Status", "Team", "Outcome", "Placed on", "Prompt", "Predicted hit", "Reported hit", "Miss cause",
];

function requestRow(request) {
  const attempt = request.attempts.at(-1);
  return [
    html("button", { class: "link", "data-request": request.request_id }, request.request_id),
    clock(request.started_at),
    request.status === null ? request.phase : styled(request.status < 400 ? "good" : "bad", request.status),
    request.key_name ?? "–",
    outcome(request),
    attempt ? rankName(attempt.instance, attempt.dp_rank) : "–",
    count(request.prompt_tokens),
    count(request.attempts.length > 1 ? null : request.predicted_cached_tokens),
    count(request.reported_cached_tokens),
    words(request.miss_cause) + (request.miss_cause === "diverged" ? ` (${request.divergence.role})` : ""),
  ];
}

export function requestTable({ requests }) {
  const keys = requests.map((request) => `${request.started_at} ${request.request_id}`);
  return table(REQUEST_HEADINGS, requests.map(requestRow), "No requests yet.", keys);
}

export function explanation(answer) {
  const chosen = answer.chosen ?? answer.attempts.at(-1);
  const served = chosen && rankName(chosen.instance, chosen.dp_rank);
  const cached = answer.candidates.find((each) => rankName(each.instance, each.dp_rank) === served)?.cached_tokens ?? 0;
  const foreseen = { attempts: [], predicted_cached_tokens: cached, reported_cached_tokens: null };
  const result = outcome(answer.attempts ? answer : { ...answer, ...foreseen }).textContent;
  const size = answer.prompt_tokens ? `; ${count(answer.prompt_tokens)} prompt tokens` : "";
  const lines = [`${served ?? "Not placed"}: ${result}${size}.`];
  if (answer.decode) lines.push(`Decode: ${rankName(answer.decode.instance, answer.decode.dp_rank)}.`);
  if (chosen?.decode_instance) lines.push(`Decode: ${rankName(chosen.decode_instance, chosen.decode_dp_rank)}.`);
  lines.push(...(answer.warnings ?? []).map((warning) => styled("bad", warning)));
  if (answer.miss_cause) lines.push(`Miss cause: ${words(answer.miss_cause)}.`);
  if (answer.fallback) lines.push(`Not tokenized: ${answer.fallback.detail}.`);
  if (answer.divergence) {
    const { position, message_index, role, lost_tokens } = answer.divergence;
    const where = message_index === null ? partName(role) : `message ${message_index} (${role})`;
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
