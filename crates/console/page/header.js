// The top bar: choosing a rule set, and finding a customer in it.

import { asContext, placeholders } from "./context.js";
import { clipped, element, find, note, update } from "./dom.js";
import { amount, bytes } from "./format.js";
import * as route from "./route.js";

const menu = find("set-menu", HTMLElement);
const setSearch = find("set-search", HTMLInputElement);
const list = find("rule-sets", HTMLElement);
const form = find("find", HTMLFormElement);
const by = find("find-by", HTMLSelectElement);
const wanted = find("find-value", HTMLInputElement);

/** @type {string[]} */
let names = [];

/** @param {route.Route} place */
export function move({ set: ruleSet }) {
  update(find("set-name", HTMLElement), [clipped(ruleSet ?? "Rule sets")]);
  document.title = `${ruleSet === undefined ? "" : `${ruleSet} · `}rate_limit console`;
  drawList();
}

/**
 * @param {import("./api.js").Overview} overview
 * @param {string | undefined} ruleSet
 */
export function draw({ database, memory, rule_sets, rules }, ruleSet) {
  const facts = `${database} · ${amount(memory.counters)} counters in ${bytes(memory.used_bytes)}`;
  update(find("facts", HTMLElement), [facts]);
  names = rule_sets;
  find("set-button", HTMLElement).hidden = names.length === 0;
  drawList();

  form.hidden = ruleSet === undefined || rules.length === 0;
  const paths = new Map(rules.flatMap(({ key }) => placeholders(key)).map((it) => [it.text, it.path]));
  const fields = [...paths].map(([text, path]) => [JSON.stringify(path), text]);
  const choices = [["key", "Key"], ...fields, ["context", "Whole context"]];
  update(
    by,
    choices.map(([value, label]) => element("option", { value }, label ?? "")),
  );
  hint();
}

function drawList() {
  const [{ set: current }, typed] = [route.current(), setSearch.value.trim()];
  /** @param {string} name */
  const place = (name) => name.toLowerCase().indexOf(typed.toLowerCase());
  // Enter opens the first: the very name, or else the shortest of those that have the text earliest.
  /** @type {(a: string, b: string) => number} */
  const byLikeness = (a, b) => Number(b === typed) - Number(a === typed) || place(a) - place(b) || a.length - b.length;
  const found = typed ? names.filter((name) => place(name) >= 0).sort(byLikeness) : names;
  const links = found.map((set) =>
    element("a", { href: route.href({ set }), ariaCurrent: String(set === current) }, clipped(set)),
  );
  update(list, links.length > 0 ? links : [note("No rule set matches")]);
}

function hint() {
  wanted.placeholder = by.value === "context" ? '{"user": {"id": 7}}' : "Find a customer";
}

by.addEventListener("change", hint);
setSearch.addEventListener("input", drawList);
setSearch.addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  list.querySelector("a")?.click();
});
list.addEventListener("click", () => menu.hidePopover());
menu.addEventListener("beforetoggle", () => {
  setSearch.value = "";
  drawList();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  const [{ set }, value] = [route.current(), wanted.value.trim()];
  if (by.value === "key") route.go({ set, key: value });
  else if (by.value === "context") route.go({ set, context: value, whole: true });
  else route.go({ set, context: asContext([{ path: JSON.parse(by.value), value }]) });
});
