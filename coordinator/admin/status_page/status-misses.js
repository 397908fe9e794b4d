// Why the cache missed, and where prompts diverge.

import { $, bar, count, note, optionalTable, period, table, teamName, update, words } from "./status-elements.js";

const ADVICE = {
  diverged: "Prompts repeat earlier ones, but differ from them early. The table below says whose, and where.",
  cordoned: "Their prefixes are on ranks that are cordoned or draining.",
  rank_down: "Their prefixes are on ranks that are down, tripped or asleep.",
  rank_removed: "Their prefixes left with an instance.",
  cleared: "A rank's cache was reset, or the rank restarted.",
  evicted: "The caches are too small for this traffic.",
  traded_for_load: "The ranks that hold their prefixes were too busy.",
  silent_rank: "A rank sends no events; run kv-coordinator doctor.",
  tokenizer_disagreement: "Our token ids differ from the engine's; run kv-coordinator doctor.",
};
const PARTS = {
  system: "the system prompt", tools: "the tools", tool: "a tool's result", assistant: "an assistant message",
  prompt: "the prompt", unknown: "an unknown part",
};

export const partName = (part) => PARTS[part] ?? `a ${part} message`;

export function showMisses(status) {
  const recent = (cause) => status.recent_misses[cause] ?? 0;
  const causes = Object.entries({ ...status.misses, ...status.fallbacks }).filter(([, times]) => times);
  causes.sort(([one, its], [other, others]) => recent(other) - recent(one) || others - its);
  const most = Math.max(...causes.map(([cause]) => recent(cause)), 1);
  const rows = causes.map(([cause, times]) => [
    words(cause), bar(recent(cause) / most, count(recent(cause))), count(times),
  ]);
  const [leading] = causes.find(([cause]) => recent(cause) && ADVICE[cause]) ?? [];
  const advice = leading ? [note(`${words(leading)}: ${ADVICE[leading]}`)] : [];
  update($("misses"), table(["Cause", period(status).replace("l", "L"), "Total"], rows, "No misses yet."), ...advice);

  const divergences = status.divergences.map((row) => [
    teamName(row.team), partName(row.part), count(row.requests), count(row.lost_tokens), row.model,
  ]);
  const caption = `In the ${period(status)}. A timestamp, or tools in a new order, are the usual reasons.`;
  optionalTable("divergences", ["Team", "Differs in", "Requests", "Tokens lost", "Model"], divergences, caption);
}
