// Calls over time, as the console has sampled them. Choosing a bar narrows the totals and the log to its time.

import * as api from "./api.js";
import { HEIGHT, scale, stackedBar } from "./bars.js";
import { clipped, element, find, note, shape, show, update } from "./dom.js";
import { amount, duration, moment, roundUp, timeOfDay } from "./format.js";
import * as route from "./route.js";

const SERIES = /** @type {const} */ (["allowed", "shadow", "denied", "errors"]);
const SHARE = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 });
const USUAL_STEP = 10;
const LOWEST_SCALE = 10;
const DENYING_RULES_SHOWN = 4;

const chart = find("chart", SVGSVGElement);
const range = find("range", HTMLSelectElement);
const peak = find("peak", HTMLButtonElement);

/** @type {api.Bar[]} */
let bars = [];

/** @param {route.Route} place */
const stepOf = ({ step }) => ([...range.options].some(({ value }) => value === step) ? Number(step) : USUAL_STEP);

/**
 * The time of the chosen bar, in milliseconds.
 * @param {route.Route} place
 */
export function chosenTime(place) {
  const start = Number(place.bar);
  return start > 0 ? { since: start * 1000, until: (start + stepOf(place)) * 1000 } : undefined;
}

/**
 * @param {route.Route & {set: string}} place
 * @param {api.Rule[]} rules
 * @param {AbortSignal} signal
 */
export async function refresh(place, rules, signal) {
  /** @param {api.Rule} rule */
  const seriesOf = ({ rule_set, name }) => ({ rule_set, rule: name });
  const [step, rule] = [stepOf(place), rules.find(({ name }) => name === place.rule)];
  const bar = chosenTime(place) && Number(place.bar);
  const series = rule ? seriesOf(rule) : { rule_set: place.set };
  const traffic = await api.traffic({ step, series, rules: rules.map(seriesOf), bar }, signal);
  bars = traffic.bars;

  range.value = String(step);
  const each = step === 1 ? "second" : duration(step);
  show("chart-caption", `${rule ? "This rule's verdicts" : "Calls"} in each ${each}`);
  drawBars(step, bar);
  const counted = bars.filter(({ start }) => start === (bar ?? start));
  drawTotals(counted, rule !== undefined);
  const during = bar
    ? `In the ${duration(step)} from ${moment(bar * 1000)}`
    : `In the last ${range.selectedOptions[0]?.text}`;
  const unseen = counted.length === 0 || counted.some(({ gap }) => gap) ? ", as far as it was seen" : "";
  show("chart-period", during + unseen);
  find("whole-range", HTMLElement).hidden = !bar;
  peak.hidden = !bars.some(({ denied }) => denied > 0);
  show("denying", ...denying(place, rules, traffic.rules));
}

/**
 * @param {number} step
 * @param {number | undefined} chosen
 */
function drawBars(step, chosen) {
  const top = roundUp(Math.max(LOWEST_SCALE, ...bars.map((bar) => sum(SERIES.map((series) => bar[series])))));
  const shapes = bars.flatMap((bar, x) => {
    const marks = [bar.gap && "gap", bar.start === chosen && "chosen"].flatMap((mark) => mark || []);
    const column = marks.map((mark) => shape("rect", { class: mark, x, y: 0, width: 1, height: HEIGHT }));
    const parts = Object.fromEntries(SERIES.map((series) => [series, bar[series]]));
    return [...column, ...stackedBar(parts, { x: x + 0.1, width: 0.8, top })];
  });
  chart.setAttribute("viewBox", `0 0 ${bars.length} ${HEIGHT}`);
  update(chart, shapes);
  show("chart-scale", ...scale(top));
  const first = bars[0]?.start ?? 0;
  const times = [0, 0.25, 0.5, 0.75].map((part) => timeOfDay((first + part * step * bars.length) * 1000, step < 10));
  show("chart-times", ...[...times, "now"].map((time) => element("span", {}, time)));
}

/**
 * @param {api.Bar[]} counted
 * @param {boolean} isOfRule
 */
function drawTotals(counted, isOfRule) {
  /** @param {keyof api.Counts} series */
  const total = (series) => Math.round(sum(counted.map((bar) => bar[series])));
  for (const series of SERIES) show(`total-${series}`, amount(total(series)));
  // A call that a shadow rule would deny is allowed, so only that rule's own chart sets it apart.
  find("shadow-total", HTMLElement).hidden = !isOfRule;
  const share = total("denied") / sum(SERIES.map(total));
  show("share-denied", ...(share > 0 ? [SHARE.format(share)] : []));
}

/**
 * The rules that denied the most, each as a link to its own view.
 * @param {route.Route} place
 * @param {api.Rule[]} rules
 * @param {api.Counts[]} totals
 */
function denying(place, rules, totals) {
  const links = rules
    .map(({ name }, index) => ({ name, denied: Math.round(totals[index]?.denied ?? 0) }))
    .filter(({ denied }) => denied > 0)
    .sort((a, b) => b.denied - a.denied)
    .slice(0, DENYING_RULES_SHOWN)
    .map(({ name, denied }) =>
      element("a", { href: route.href({ ...place, rule: name }) }, clipped(name), note(amount(denied))),
    );
  return links.length > 0 ? [note("Denied by"), ...links] : [];
}

/** @param {number[]} values */
const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {api.Bar | undefined} bar */
const choose = (bar) => route.change({ bar: bar && String(bar.start) });

range.addEventListener("change", () => route.change({ step: range.value, bar: undefined }));
chart.addEventListener("click", ({ clientX }) => {
  const { left, width } = chart.getBoundingClientRect();
  choose(bars[Math.floor(((clientX - left) / width) * bars.length)]);
});
peak.addEventListener("click", () => choose(bars.toSorted((a, b) => b.denied - a.denied)[0]));
find("whole-range", HTMLElement).addEventListener("click", () => choose(undefined));
