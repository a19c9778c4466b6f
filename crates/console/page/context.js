// Guesses at contexts, from the text of rules. The database has the last word on each.

import { oneLine, words } from "./format.js";

/**
 * @typedef {import("./api.js").Rule} Rule
 * @typedef {(string | number)[]} Path
 * @typedef {[Path, unknown]} Entry
 * @typedef {{path: Path, value: string}} Field One value of a context. Keys and overrides compare values as text.
 */

const STRING = String.raw`"(?:[^"\\]|\\.)*"`;
const PLACEHOLDER = new RegExp(String.raw`\{((?:${STRING}|[^{}|"])+)([^{}]*)\}`, "g");
const STEP = new RegExp(String.raw`(${STRING})|\[(\d+|\*)\]|([^."[\s]+)`, "g");
/** Up to a method, such as `.size()`. */
const PATH = String.raw`\$((?:\.${STRING}|\.\w+(?![\w(])|\[(?:\d+|\*)\])+)(?:\.\w+\(\))*`;
const LITERAL = String.raw`${STRING}|-?[\d.]+|true|false|null`;
const TEST = new RegExp(String.raw`${PATH}(?:\s*(==|!=|<>|>=|<=|>|<|starts with|like_regex)\s*(${LITERAL}))?`, "g");
const NEGATION = /!\s*(?:exists\s*)?\((?:[^()]|\([^()]*\))*\)/g;

/** @type {Record<string, string | number>} For a parameter that is not an amount. */
const SAMPLES = { window: 60, per: 60, interval: 1, period: "1 month", "time zone": "UTC", anchor: "2025-01-01" };

/**
 * @param {string} text
 * @returns {Path}
 */
const parsePath = (text) =>
  [...text.matchAll(STEP)].map(([, quoted, index, name]) =>
    index ? Number(index) || 0 : quoted ? literal(quoted) : name,
  );

/**
 * JSON has fewer escapes than SQL/JSON paths do.
 * @param {string} text
 */
function literal(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text.slice(1, -1);
  }
}

/** @param {string} template A rule's key. */
export const placeholders = (template) =>
  [...template.matchAll(PLACEHOLDER)].map(([, text = "", filters = ""]) => ({
    text: text.trim(),
    path: parsePath(text),
    isAddress: /\bip\b/i.test(filters),
    isHashed: /\bhash\b/i.test(filters),
  }));

/**
 * A context of these values. Of two for one path, the first stays.
 * @param {Entry[]} entries
 */
function withValues(entries) {
  // With no prototype, a path such as `__proto__.x` is a path like any other.
  const root = Object.create(null);
  for (const [path, value] of entries) {
    let parent = root;
    path.forEach((step, index) => {
      if (typeof parent !== "object") return;
      const next = path[index + 1];
      const container = typeof next === "number" ? [] : Object.create(null);
      parent = parent[step] ??= next === undefined ? value : container;
    });
  }
  return root;
}

/** @param {Field[]} fields */
export const asContext = (fields) => JSON.stringify(withValues(fields.map(({ path, value }) => [path, value])));

/**
 * The values in a context or a match. A long number keeps all its digits.
 * @param {string} json
 * @returns {Field[]}
 */
export function fieldsOf(json) {
  /** @type {(name: string, value: unknown, parsed?: {source: string}) => unknown} */
  const exactly = (_, value, parsed) =>
    typeof value === "number" && !Number.isSafeInteger(value) ? parsed?.source : value;
  /** @type {(value: unknown, path: Path) => Field[]} */
  function collect(value, path) {
    if (value === null || value === undefined) return [];
    if (typeof value !== "object") return [{ path, value: String(value) }];
    return Object.entries(value).flatMap(([name, inner]) =>
      collect(inner, [...path, Array.isArray(value) ? Number(name) : name]),
    );
  }
  return collect(JSON.parse(json, exactly), []);
}

/** @param {Path} path */
export const pathInWords = (path) =>
  path.map((step, index) => (typeof step === "number" ? `[${step}]` : `${index > 0 ? "." : ""}${step}`)).join("");

/** @param {Field} field */
export const fieldInWords = ({ path, value }) => oneLine(`${pathInWords(path)} = ${value}`);

/**
 * An override's match, such as `{"user": {"id": 7}}`, as "user.id = 7".
 * @param {string} match
 */
export const matchInWords = (match) => fieldsOf(match).map(fieldInWords).join();

/** @param {Field} field */
export const isRange = ({ value }) => /^([\d.]{7,}\/(?!32$)|[\da-f]*:[\da-f:.]*\/(?!128$))\d+$/i.test(value);

/**
 * One client has a whole IPv6 /64, so that is what an override on its address should match. Other text stays.
 * @param {string} value
 */
export function networkOf(value) {
  const address = URL.parse(`http://[${value.replace(/^\[|\](:\d+)?$/g, "")}]`)?.hostname.slice(1, -1);
  // What starts with two colons is an IPv4 address in IPv6's spelling, or the loopback.
  if (!address || address.startsWith("::")) return value;
  const [start = [], end = []] = address.split("::").map((half) => half.split(":").filter(Boolean));
  const groups = [...start, ...Array(8 - start.length - end.length).fill("0"), ...end];
  return `${new URL(`http://[${groups.slice(0, 4).join(":")}::]`).hostname.slice(1, -1)}/64`;
}

/**
 * The rules whose key needs more than these fields, each with what it lacks.
 * @param {Rule[]} rules
 * @param {Field[]} fields
 */
export function missingFields(rules, fields) {
  const given = new Set(fields.map(({ path }) => JSON.stringify(path)));
  return rules
    .map(({ name, key }) => ({
      rule: name,
      missing: placeholders(key).filter(({ path }) => !given.has(JSON.stringify(path))),
    }))
    .filter(({ missing }) => missing.length > 0);
}

/**
 * The text before, between and after a template's placeholders.
 * @param {string} template
 */
export const textsOf = (template) =>
  template
    .trim()
    .split(PLACEHOLDER)
    .filter((_, index) => index % 3 === 0);

/**
 * The values that a key was made of, and apart from them those of which it has only the digest.
 * In each value but the last, the character that follows it in the template is escaped.
 * @param {string} template
 * @param {string} key
 */
export function fieldsOfKey(template, key) {
  const [prefix = "", ...suffixes] = textsOf(template);
  /** @type {{fields: Field[], digests: Field[]}} */
  const found = { fields: [], digests: [] };
  let position = prefix.length;
  for (const [index, { path, isHashed }] of placeholders(template).entries()) {
    const isLast = index + 1 === suffixes.length;
    const suffix = suffixes[index] || (isLast ? "" : "|");
    const escape = suffix.startsWith("\\") ? "%" : "\\";
    let value = isLast ? key.slice(position, key.length - suffix.length) : "";
    while (!isLast && position < key.length && !key.startsWith(suffix, position)) {
      if (key[position] === escape) position++;
      value += key[position++] ?? "";
    }
    position += suffix.length;
    if (value === "" || !key.startsWith(prefix)) return { fields: [], digests: [] };
    (isHashed ? found.digests : found.fields).push({ path, value });
  }
  return found;
}

/**
 * A context to which the rules apply. Where their conditions exclude each other, the earlier wins.
 * @param {Rule[]} rules
 */
export function example(rules) {
  const live = rules.filter(({ mode }) => mode !== "off");
  const fields = live.flatMap(({ policy, cost }) =>
    [policy, Array.isArray(cost) ? cost : { cost: cost ?? 1 }]
      .flat()
      .flatMap((one) => Object.entries(one).map(([name, value]) => [words(name), String(value)])),
  );
  const cases = fields.flatMap(([name, value]) => (name === "when" ? [value ?? ""] : []));
  const tests = [...live.flatMap(({ conditions }) => conditions), ...cases].flatMap((condition) => [
    ...condition.replace(NEGATION, "").matchAll(TEST),
  ]);
  /** @type {Entry[]} */
  const required = tests.map(([, path = "", operator, operand = "null"]) => [
    parsePath(path),
    satisfying(operator, literal(operand)),
  ]);
  /** @type {Entry[]} */
  const parameters = fields
    .filter(([name]) => name !== "when")
    .flatMap(([name = "", value = ""]) =>
      [...value.matchAll(TEST)].map(
        ([, path = ""]) => /** @type {Entry} */ ([parsePath(path), SAMPLES[name] ?? (name === "cost" ? 1 : 100)]),
      ),
    );
  /** @type {Entry[]} */
  const keys = live
    .flatMap(({ key }) => placeholders(key))
    .sort((a, b) => Number(b.isAddress) - Number(a.isAddress))
    .map(({ path, isAddress }) => [path, isAddress ? "192.0.2.1" : "test"]);
  const exact = required.filter(([, value]) => value !== ANY && value !== null);
  /** @type {Entry[]} */
  const present = required.filter(([, value]) => value === ANY).map(([path]) => [path, "test"]);
  // The longest first, so that an object that must exist is not made a string.
  present.sort(([a], [b]) => b.length - a.length);
  return withValues([...exact, ...parameters, ...keys, ...present]);
}

const ANY = Symbol("any value");

/**
 * A value that passes the test. Null means that the path should be absent.
 * @param {string | undefined} operator
 * @param {string | number | boolean | null} operand
 */
function satisfying(operator, operand) {
  if (operator === "like_regex") return matching(String(operand));
  if (operator && ["==", ">=", "<=", "starts with"].includes(operator)) return operand;
  if (typeof operand === "number") return operand + (operator === "<" ? -1 : 1);
  return typeof operand === "boolean" ? !operand : ANY;
}

/**
 * Text that a plain regular expression matches: the first of each choice, and one of each class.
 * @param {string} pattern
 */
const matching = (pattern) =>
  pattern
    .replace(/\((?:\?:)?([^()|]*)[^()]*\)/g, "$1")
    .replace(/\|.*/s, "")
    .replace(/\[(\^?)(\\?.)[^\]]*\]/g, (_, negated, first) => (negated ? "x" : first))
    .replace(/\\(.)|\{[\d,]+\}|[$^*+?]/g, (_, sign = "") => (/[dw]/.test(sign) ? "1" : sign));
