// How the fleet is shared: the queue, the teams and the canaries.

import { count, duration, optionalTable, percent, period, styled, teamName, words } from "./status-elements.js";

const marked = (kind, value, text) => (value ? styled(kind, text) : text);
const exactPercent = (share) => `${Number((100 * share).toPrecision(3))}%`;
const listed = (values) => values.join(", ") || "–";

export function showQueues(status) {
  const rows = status.queues.map((row) => [
    row.model,
    marked("warn", row.queued, count(row.queued) + (row.deferred ? ` (${count(row.deferred)} deferred)` : "")),
    duration(row.longest_wait_seconds),
    duration(row.mean_wait_seconds),
    count(row.running) + (row.slots ? ` of ${count(row.slots)}` : ""),
  ]);
  let caption = `The mean is for the ${period(status)}.`;
  if (status.queues.some((row) => row.deferred)) caption += " Deferred requests are cold, and wait for warm ones.";
  optionalTable("queues", ["Model", "Queued", "Longest wait", "Mean wait", "Running"], rows, caption);
}

export function showTeams(status) {
  const headings = [
    "Team", "Queued", "Longest wait", "Running", "Priority", "Share", "Prompt tokens", "Cached", "Output tokens",
    "Mean first token", "Refused",
  ];
  const rows = status.teams.map((row) => {
    const refusals = Object.entries(row.refusals).map(([cause, times]) => `${count(times)} ${words(cause)}`);
    return [
      teamName(row.team),
      marked("warn", row.queued, count(row.queued)),
      duration(row.longest_wait_seconds),
      count(row.running),
      listed(row.priorities),
      listed(row.shares),
      count(row.prompt_tokens),
      percent(row.cached_share),
      count(row.output_tokens),
      duration(row.mean_first_token_seconds),
      marked("bad", refusals.length, listed(refusals)),
    ];
  });
  const caption = `Tokens, first tokens and refusals are this coordinator's, in the ${period(status)}.`;
  optionalTable("teams", headings, status.teams.some((row) => row.team) ? rows : [], caption);
}

export function showCanaries(status) {
  const headings = [
    "Instance", "Traffic share", "Share of requests", "Failed", "Mean first token", "Cached", "Labels", "Model",
  ];
  const rows = status.canaries.map((row) => [
    row.instance ?? "all others",
    exactPercent(row.traffic_share),
    percent(row.request_share),
    row.failed_share ? styled("bad", exactPercent(row.failed_share)) : percent(row.failed_share),
    duration(row.mean_first_token_seconds),
    percent(row.cached_share),
    listed(Object.entries(row.labels).map(([name, value]) => `${name}=${value}`)),
    row.model,
  ]);
  const caption = `The traffic share is of new conversations. The other figures are for the ${period(status)}.`;
  optionalTable("canaries", headings, rows, caption);
}
