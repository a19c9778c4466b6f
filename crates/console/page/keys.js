// The busiest keys, with what each has left.

import { badge, cell, clippedCell, element, find, updateTable } from "./dom.js";
import { amount, duration } from "./format.js";

/** @typedef {import("./api.js").Usage} Usage */

const body = find("keys", HTMLTableSectionElement);

/** @param {string} message Stands in place of the keys. */
export const drawMessage = (message) => updateTable(body, [], message);

/** @param {Usage[]} keys */
export function draw(keys) {
  const rows = keys.map((usage) =>
    element(
      "tr",
      {},
      clippedCell("key", usage.key),
      clippedCell("rule", usage.rule),
      usage.blocked_until === null
        ? quota(usage)
        : cell("quota", badge("blocked", `Blocked for ${until(usage.blocked_until, usage.at)}`)),
      cell("number", until(usage.reset_at, usage.at)),
    ),
  );
  updateTable(body, rows, "No key is using its quota");
}

/** @param {Usage} usage */
function quota({ limit, remaining }) {
  const share = limit === null ? 1 : (remaining ?? 0) / limit || 0;
  return cell(
    share === 0 ? "quota spent" : "quota",
    element("meter", { value: share }),
    element("span", { className: "remaining" }, amount(remaining)),
    element("span", { className: "note" }, ` of ${amount(limit)}`),
  );
}

/**
 * @param {string | null} instant
 * @param {string} now
 */
const until = (instant, now) =>
  instant === null ? "never" : duration((Date.parse(instant) - Date.parse(now)) / 1000);
