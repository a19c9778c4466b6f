// Allowed and blocked over time: stacked bars, from the differences between polled totals.

import { element, find, update } from "./dom.js";
import { amount, compact } from "./format.js";

/**
 * @typedef {import("./api.js").Rule} Rule
 * @typedef {{allowed: number, blocked: number, shadow: number}} Counts
 */

const SECONDS = 120;
const SERIES = /** @type {const} */ (["allowed", "shadow", "blocked"]);
/** @type {Counts} */
const NONE = { allowed: 0, blocked: 0, shadow: 0 };

const chart = find("chart", SVGSVGElement);

/** @type {{second: number, totals: Map<string, Counts>}[]} */
const samples = [];

/** @param {Rule} rule */
const identity = (rule) => JSON.stringify([rule.rule_set, rule.name]);

/**
 * Keeps the totals of every rule, so that any of them has a history once it is chosen.
 * @param {import("./api.js").Overview} overview
 */
export function record({ at, rules }) {
  const second = Math.floor(Date.parse(at) / 1000);
  const totals = new Map();
  for (const rule of rules) {
    const { allowed, denied: blocked, shadow_denied: shadow } = rule;
    totals.set(identity(rule), { allowed, blocked, shadow });
  }
  // The first sample is the baseline, and stays; of later ones, each second keeps its last.
  if (samples.length > 1 && samples.at(-1)?.second === second) samples.pop();
  samples.push({ second, totals });
  while ((samples[0]?.second ?? second) < second - SECONDS) samples.shift();
}

/** @param {Rule[]} rules */
export function draw(rules) {
  const steps = differences(rules.map(identity));
  const rates = steps.map(({ counts, seconds }) => sum(SERIES.map((s) => counts[s])) / seconds);
  const top = roundUp(Math.max(...rates, 10));

  chart.setAttribute("viewBox", `0 0 ${SECONDS} ${top}`);
  update(chart, steps.flatMap((step) => bars(step, top)));
  const marks = [top, top / 2, 0].map((mark) => element("span", {}, compact(mark)));
  update(find("chart-scale", HTMLElement), marks);
  for (const series of SERIES) {
    const total = sum(steps.map(({ counts }) => counts[series]));
    find(`total-${series}`, HTMLElement).textContent = amount(total);
  }
  find("chart-caption", HTMLElement).textContent =
    rules.length > 1 ? "Per second; a call counts once for each rule" : "Per second";
}

/**
 * What the rules counted between each sample and the next, and where on the chart that ends.
 * @param {string[]} identities
 */
function differences(identities) {
  const now = samples.at(-1)?.second ?? 0;
  return samples.slice(1).map((after, index) => {
    const before = samples[index] ?? after;
    const counts = { ...NONE };
    for (const rule of identities) {
      const [from, to] = [before.totals.get(rule) ?? NONE, after.totals.get(rule) ?? NONE];
      // A total that fell started again from zero, as it does after a restart.
      for (const s of SERIES) counts[s] += to[s] < from[s] ? to[s] : to[s] - from[s];
    }
    const seconds = Math.max(after.second - before.second, 1);
    return { counts, seconds, end: SECONDS - (now - after.second) };
  });
}

/**
 * @param {{counts: Counts, seconds: number, end: number}} step
 * @param {number} top
 */
function bars({ counts, seconds, end }, top) {
  let y = top;
  return SERIES.filter((series) => counts[series] > 0).map((series) => {
    const height = counts[series] / seconds;
    y -= height;
    const bar = document.createElementNS("http://www.w3.org/2000/svg", "rect");
    const attributes = { class: series, x: end - seconds, y, width: seconds - 0.2, height };
    for (const [name, value] of Object.entries(attributes)) bar.setAttribute(name, String(value));
    return bar;
  });
}

/** @param {number[]} values */
const sum = (values) => values.reduce((total, value) => total + value, 0);

/**
 * The next round number with a round half.
 * @param {number} value
 */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}
