// Numbers, times and messages as the page words them.

const AMOUNT = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const CLOCK = new Intl.DateTimeFormat("en-GB", {
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  fractionalSecondDigits: 3,
});

/** @type {[unit: string, seconds: number][]} */
const UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
];

/** @param {number | null} value Null where there is no limit. */
export const amount = (value) => (value === null ? "∞" : AMOUNT.format(value));

/** @param {number} value */
export const compact = (value) => COMPACT.format(value);

/** @param {number} count */
export const bytes = (count) =>
  count < 2 ** 20 ? `${Math.ceil(count / 2 ** 10)} kB` : `${(count / 2 ** 20).toFixed(1)} MB`;

/** @param {string} instant */
export const clock = (instant) => CLOCK.format(new Date(instant));

/**
 * Rounded up, in the largest unit that fits twice.
 * @param {number} seconds
 */
export function duration(seconds) {
  const [unit, length] = UNITS.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${amount(Math.ceil(Math.max(seconds, 0) / length))} ${unit}`;
}

/** @param {unknown} error */
export function sentence(error) {
  const message = error instanceof Error ? error.message : String(error);
  return `${message.charAt(0).toUpperCase()}${message.slice(1)}.`;
}
