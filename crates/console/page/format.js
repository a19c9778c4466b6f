// Numbers, times and messages as the page words them.

const AMOUNT = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const DAY = new Intl.DateTimeFormat("en-US", { day: "numeric", month: "short", year: "numeric" });
const ZONE = new Intl.DateTimeFormat("en-GB", { timeZoneName: "short" });
const MINUTE = new Intl.DateTimeFormat("en-GB", { timeStyle: "short" });
const SECOND = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const CHARACTERS = new Intl.Segmenter();
const LONGEST_QUOTE = 300;

/** @type {[unit: string, seconds: number][]} */
const UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

/** @param {number | null} value Null where there is no limit. */
export const amount = (value) => (value === null ? "∞" : AMOUNT.format(value));

/** @param {number} value */
export const compact = (value) => COMPACT.format(value);

/** @param {number} count */
export const bytes = (count) =>
  count < 2 ** 20 ? `${Math.ceil(count / 2 ** 10)} kB` : `${(count / 2 ** 20).toFixed(1)} MB`;

/**
 * The next round number with a round half, for the top of a chart.
 * @param {number} value
 */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}

/** @type {(instant: number, withSeconds: boolean) => string} */
export const timeOfDay = (instant, withSeconds) => (withSeconds ? SECOND : MINUTE).format(instant);

/** @param {Date} date */
export const zoneName = (date) => ZONE.formatToParts(date).find(({ type }) => type === "timeZoneName")?.value ?? "";

/**
 * In full, as "8 Jan 2027, 18:00:00 UTC", so that it can be passed on to a customer.
 * @param {string | number} instant
 */
export function moment(instant) {
  const date = new Date(instant);
  if (Number.isNaN(date.getTime())) return String(instant);
  const { day, month, year } = Object.fromEntries(DAY.formatToParts(date).map(({ type, value }) => [type, value]));
  return `${day} ${month} ${year}, ${SECOND.format(date)} ${zoneName(date)}`;
}

/**
 * In its two largest units, as "2 d 1 h".
 * @param {number} seconds
 */
export function duration(seconds) {
  const whole = Math.ceil(Math.max(seconds, 0));
  const parts = UNITS.map(([unit, length], index) => {
    const count = Math.floor((whole % (UNITS[index - 1]?.[1] ?? Infinity)) / length);
    return count > 0 ? `${amount(count)} ${unit}` : "";
  });
  return parts.filter(Boolean).slice(0, 2).join(" ") || "0 s";
}

/**
 * @param {string} instant
 * @param {string} now
 */
export const wait = (instant, now) => duration((Date.parse(instant) - Date.parse(now)) / 1000);

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${amount(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * With a visible sign for each character that would break the line or turn it round.
 * @param {string} text
 */
export const oneLine = (text) =>
  text.replace(/[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu, (sign) => (sign === "\n" ? "↵" : "�"));

/**
 * For a sentence or a tooltip: cut between two characters, if it is long.
 * @param {string} text
 */
export function shortened(text) {
  const cut = text.length > LONGEST_QUOTE ? CHARACTERS.segment(text).containing(LONGEST_QUOTE) : undefined;
  return oneLine(cut ? `${text.slice(0, cut.index)}…` : text);
}

/** @param {{kind: string, factor: number | null, to_limit: number | null}} override */
export function effectInWords({ kind, factor, to_limit }) {
  if (kind === "scale") return factor === null ? `Limit ${amount(to_limit)}` : `Limit × ${amount(factor)}`;
  return kind === "ban" ? "Banned" : "Exempt";
}

/**
 * Names are stored as they were written, in any letter case and with any separator.
 * @param {string} name
 */
export const words = (name) =>
  name
    .replace(/([a-z])([A-Z])/g, "$1 $2")
    .replace(/[_-]/g, " ")
    .toLowerCase();

/** @param {unknown} error */
export function sentence(error) {
  const message = error instanceof Error ? error.message : String(error);
  return `${message.charAt(0).toUpperCase()}${message.slice(1)}.`;
}
