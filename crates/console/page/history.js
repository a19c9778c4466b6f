// What a customer has used in each period of their quotas, and who paid for it.

import { cell, clipped, element, find, labelled, note, row, shape, show, updateTable } from "./dom.js";
import { amount, compact, moment, roundUp } from "./format.js";

/** @typedef {import("./api.js").Period} Period */

/** A chart has room for at least this many bars, so that a lone one is not as wide as the page. */
const FEWEST_BARS = 12;

/** @param {Period[]} periods The latest first. */
export function draw(periods) {
  find("history-card", HTMLElement).hidden = periods.length === 0;
  const rules = [...new Set(periods.map(({ rule }) => rule))];
  show("history-charts", ...rules.map((rule) => chart(rule, periods.filter((it) => it.rule === rule).reverse())));
  updateTable("history", periods.map(periodRow), "");
}

/**
 * @param {string} rule
 * @param {Period[]} periods The oldest first.
 */
function chart(rule, periods) {
  const top = roundUp(Math.max(1, ...periods.map(({ used }) => used)));
  const width = Math.max(periods.length, FEWEST_BARS);
  const svg = shape("svg", { viewBox: `0 0 ${width} ${top}`, preserveAspectRatio: "none", role: "img", "aria-label": `Use of ${rule} in each period` });
  periods.forEach(({ used, credit_used, overage = 0 }, index) => {
    let y = top;
    const parts = { allowed: used - credit_used - overage, credited: credit_used, shadow: overage };
    for (const [series, height] of Object.entries(parts).filter(([, height]) => height > 0)) {
      y -= height;
      svg.append(shape("rect", { class: series, x: index + 0.15, y, width: 0.7, height }));
    }
  });
  const scale = [top, top / 2, 0].map((mark) => element("span", {}, compact(mark)));
  const span = `${moment(periods[0]?.period_start ?? 0)} to ${moment(periods.at(-1)?.period_end ?? 0)}`;
  return element(
    "figure",
    {},
    element("figcaption", {}, clipped(rule), note(`Each period with use, from ${span}`)),
    element("div", { className: "chart" }, element("div", { className: "scale" }, ...scale), svg),
  );
}

/** @param {Period} period */
const periodRow = ({ rule, period_start, period_end, limit, used, credit_used, overage = 0 }) =>
  row(
    cell("", rule),
    labelled("From", "time", moment(period_start)),
    labelled("To", "time", moment(period_end)),
    labelled("Used", "number used", amount(used), note(` of ${amount(limit)}`)),
    labelled("From credit", `number ${credit_used ? "" : "zero"}`, amount(credit_used)),
    labelled("Overage", `number overage ${overage ? "shadow" : "zero"}`, amount(overage)),
  );
