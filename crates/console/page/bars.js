// What the charts share: stacked bars, and their scale.

import { element, shape } from "./dom.js";
import { compact } from "./format.js";

/** Of every chart's view box. Amounts are scaled to it, since browsers cap a coordinate at about 33 million. */
export const HEIGHT = 100;

/**
 * @param {Record<string, number>} parts By series, from the bottom up.
 * @param {{x: number, width: number, top: number}} place `top` is the value at the chart's upper edge.
 */
export function stackedBar(parts, { x, width, top }) {
  const shapes = [];
  let y = HEIGHT;
  for (const [series, value] of Object.entries(parts).filter(([, value]) => value > 0)) {
    const height = (value / top) * HEIGHT;
    y -= height;
    shapes.push(shape("rect", { class: series, x, y, width, height }));
  }
  return shapes;
}

/** @param {number} top */
export const scale = (top) => [top, top / 2, 0].map((mark) => element("span", {}, compact(mark)));
