// What a customer has used in each period of their quotas, and who paid for it.

import { HEIGHT, scale, stackedBar } from "./bars.js";
import { cell, clipped, element, find, labelled, note, row, shape, show, updateTable } from "./dom.js";
import { amount, moment, roundUp } from "./format.js";

/** @typedef {import("./api.js").Period} Period */

/** A chart has room for at least this many periods, so that a lone bar is not as wide as the page. */
const FEWEST_BARS = 12;
/** And for at most this many, so that each bar can be seen. */
const MOST_BARS = 120;

/** @param {Period[]} periods The latest first. */
export function draw(periods) {
  find("history-card", HTMLElement).hidden = periods.length === 0;
  const byRule = Map.groupBy(periods, ({ rule }) => rule);
  show("history-charts", ...[...byRule].map(([rule, own]) => chart(rule, own.reverse())));
  updateTable("history", periods.map(periodRow), "");
}

/**
 * Each bar stands at its time, so a period with no use is a space.
 * @param {string} rule
 * @param {Period[]} periods The oldest first.
 */
function chart(rule, periods) {
  const timed = periods.map((it) => ({ ...it, start: Date.parse(it.period_start), end: Date.parse(it.period_end) }));
  const last = Math.max(...timed.map(({ end }) => end));
  const unit = Math.max(...timed.map(({ start, end }) => end - start));
  const bars = timed.filter(({ start }) => start >= last - MOST_BARS * unit);
  const first = bars[0]?.start ?? last;
  const top = roundUp(Math.max(1, ...bars.map(({ used }) => used)));
  const svg = shape("svg", {
    viewBox: `0 0 ${Math.max((last - first) / unit, FEWEST_BARS)} ${HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `Use of ${rule} in each period`,
  });
  for (const { start, end, used, credit_used, overage } of bars) {
    const [left, room] = [(start - first) / unit, (end - start) / unit];
    const parts = { allowed: used - credit_used - overage, credited: credit_used, shadow: overage };
    svg.append(...stackedBar(parts, { x: left + 0.15 * room, width: 0.7 * room, top }));
  }
  return element(
    "figure",
    {},
    element("figcaption", {}, clipped(rule), note(`From ${moment(first)} to ${moment(last)}`)),
    element("div", { className: "chart" }, element("div", { className: "scale" }, ...scale(top)), svg),
  );
}

/** @param {Period} period */
const periodRow = ({ rule, period_start, period_end, limit, used, credit_used, overage }) =>
  row(
    cell("", rule),
    labelled("From", "time", moment(period_start)),
    labelled("To", "time", moment(period_end)),
    labelled("Used", "number used", amount(used), note(` of ${amount(limit)}`)),
    labelled("From credit", `number ${credit_used ? "" : "zero"}`, amount(credit_used)),
    labelled("Overage", `number overage ${overage ? "shadow" : "zero"}`, amount(overage)),
  );
