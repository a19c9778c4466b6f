// A customer's top-ups, and the allowance that has rolled over.

import { actionButton } from "./actions.js";
import { badge, cell, clipped, find, labelled, note, row, updateTable } from "./dom.js";
import { amount, moment } from "./format.js";

/**
 * @param {import("./lookup.js").Found} found
 * @param {{rule_set: string, title: string}} customer
 */
export function draw({ context, credits }, customer) {
  find("credits-card", HTMLElement).hidden = credits.length === 0;
  const rows = credits.map((credit) => {
    const { rule, id, remaining, granted_at, expires_at, has_ended } = credit;
    const canRevoke = id !== null && !has_ended;
    return row(
      cell("", rule),
      cell("key", id === null ? badge("accent", "Rolled over") : clipped(id)),
      has_ended
        ? cell("number left zero", `${amount(credit.amount)}, ended`)
        : labelled("Left", "number left", amount(remaining), note(` of ${amount(credit.amount)}`)),
      labelled("Given", "time", granted_at === null ? "unknown" : moment(granted_at)),
      labelled("Until", "time", expires_at === null ? "no end" : moment(expires_at)),
      cell("note", credit.note ?? ""),
      cell("number", ...(canRevoke ? [actionButton("revoke", { ...customer, context, credit })] : [])),
    );
  });
  updateTable("credits", rows, "");
}
