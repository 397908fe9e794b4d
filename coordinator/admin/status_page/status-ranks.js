// The table of ranks.

import { bar, count, duration, html, note, percent, period, rankName, styled, table } from "./status-elements.js";

let sortedBy = null;

function stateOf({ instance, available }) {
  const state = available === false ? "tripped" : instance.state;
  const seconds = Math.ceil(instance.drain_seconds_left ?? 0);
  const left = state === "draining" && seconds ? `, ${seconds} s left` : "";
  return styled({ serving: "good", cordoned: "dim", draining: "dim", sleeping: "dim" }[state] ?? "bad", state + left);
}

const inFlight = ({ load }) => count(load?.in_flight) + (load?.max_running ? ` of ${count(load.max_running)}` : "");
const shareBar = (share) => (share === null || share === undefined ? "–" : bar(share, percent(share)));
const cachedTokens = ({ stream }) => (stream?.blocks.npu ?? 0) * (stream?.block_size ?? 0);
const cacheFill = (row) => (row.instance.capacity_tokens ? cachedTokens(row) / row.instance.capacity_tokens : null);

function streamState({ instance, stream }) {
  const state = stream?.state ?? "unknown";
  return styled(state === "live" ? "good" : instance.role === "decode" ? "dim" : "bad", state);
}

// Each column has a heading, its cell, and if it can be sorted, the number to sort by.
const RANK_COLUMNS = [
  ["Rank", (row) => html("span", {}, rankName(row.instance.id, row.dp_rank))],
  ["State", stateOf],
  ["Share of load", (row) => shareBar(row.share?.open_time), (row) => row.share?.open_time],
  ["Share of requests", (row) => percent(row.share?.requests), (row) => row.share?.requests],
  ["In flight", inFlight, (row) => row.load?.in_flight],
  ["Queued", (row) => count(row.load?.queued), (row) => row.load?.queued],
  ["Backlog", (row) => duration(row.load?.backlog_seconds), (row) => row.load?.backlog_seconds],
  ["Cache fill", (row) => (cacheFill(row) === null ? `${count(cachedTokens(row))} tokens` : shareBar(cacheFill(row))),
    cacheFill],
  ["Model", (row) => row.instance.model ?? "–"],
  ["Role", (row) => row.instance.role ?? "–"],
  ["Events", streamState],
  ["Gaps / restarts / drift", ({ stream }) => (stream ? `${stream.gaps} / ${stream.restarts} / ${stream.drift_blocks}` : "–")],
];

export function rankTable(status) {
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

export function sortRanksBy(heading) {
  sortedBy = sortedBy === heading ? null : heading;
}
