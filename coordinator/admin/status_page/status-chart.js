// A line chart of the last half hour, under the figures for the last few minutes.

import { clock, html, note, period, styled, svg, update } from "./status-elements.js";

export function chart(target, status, series, format, ceiling) {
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
