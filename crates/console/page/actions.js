// Changing things. Each action says what it will do, asks first, and shows the result.

import * as api from "./api.js";
import { code, element, find, show } from "./dom.js";
import { ACTIONS, overrideInWords } from "./forms.js";
import { sentence } from "./format.js";
import { poll } from "./poll.js";

/**
 * @typedef {import("./forms.js").Subject} Subject
 * @typedef {keyof typeof ACTIONS} Name
 */

const dialog = find("action", HTMLDialogElement);
const form = find("action-form", HTMLFormElement);
const fields = find("action-fields", HTMLFieldSetElement);
const confirm = find("action-confirm", HTMLButtonElement);
const close = find("action-close", HTMLButtonElement);

/** @type {api.Rights | undefined} */
let rights;
/** @type {{name: Name, subject: Subject, id: string} | undefined} What the dialog is asking about. */
let asking;
let isUnderWay = false;

/** @param {api.Rights} granted */
export function setRights(granted) {
  rights = granted;
  const off = () => ["Actions are off. To turn them on, start the console with ", code("--allow-actions"), "."];
  for (const id of ["unavailable", "customer-unavailable"]) {
    show(id, ...(rights.manage ? [] : rights.actions ? [grantNote("manage")] : off()));
  }
}

/** @param {"use" | "manage"} right */
export function grantNote(right) {
  const need = right === "use" ? "This needs a grant on the rule set." : "Actions need the right to manage it.";
  return element("span", {}, `${need} As an administrator, run `, code(rights?.grants[right] ?? ""));
}

/**
 * @param {Name} name
 * @param {Subject} subject
 * @param {string} [obstacle] Why it cannot be done, if so.
 */
export function actionButton(name, subject, obstacle) {
  const title = obstacle ?? (rights?.manage ? "" : "Actions are unavailable");
  const button = element("button", { title, disabled: title !== "" }, ACTIONS[name].label);
  button.onclick = () => ask(name, subject);
  return button;
}

/** What the user has entered, without the fields left empty. */
function entered() {
  const values = [...new FormData(form)].map(([name, value]) => [name, String(value).trim()]);
  return Object.fromEntries(values.filter(([, value]) => value));
}

/** @param {NonNullable<typeof asking>} asked */
const parameters = ({ name, subject, id }) => ({
  ...ACTIONS[name].parameters(entered(), subject),
  rule_set: subject.rule_set,
  id,
});

/**
 * @param {string} tone
 * @param {string} text
 */
function report(tone, text) {
  find("action-result", HTMLElement).className = `banner ${tone}`;
  show("action-result", text);
}

/** An override cannot be confirmed until the dialog has said what it will replace. */
const checkReplaced = poll(
  async (signal) => {
    if (!asking || !dialog.open || fields.disabled || !ACTIONS[asking.name].replaces) return;
    const question = parameters(asking);
    const replaced = "match" in question && question.match ? await api.replaced(question, signal) : [];
    if (fields.disabled) return;
    show("action-warning", ...replaced.map((old) => `It replaces ${overrideInWords(old)}.`));
    confirm.disabled = false;
  },
  (error) => show("action-warning", `Cannot tell what it would replace. ${sentence(error)}`),
);

function describe() {
  if (!asking) return;
  const action = ACTIONS[asking.name];
  show("action-summary", action.summary(entered(), asking.subject));
  confirm.disabled = action.replaces === true;
  checkReplaced();
}

/**
 * @param {Name} name
 * @param {Subject} subject
 */
function ask(name, subject) {
  dialog.showModal();
  if (isUnderWay) return;
  const action = ACTIONS[name];
  // With one id for the dialog, confirming again after a lost answer cannot credit twice.
  asking = { name, subject, id: `console-${crypto.getRandomValues(new BigUint64Array(1)).join()}` };
  show("action-title", action.title);
  show("action-warning");
  show("action-result");
  fields.replaceChildren(...action.fields(subject));
  fields.disabled = confirm.hidden = false;
  confirm.textContent = action.label;
  confirm.className = action.harsh ? "primary harsh" : "primary";
  close.textContent = "Cancel";
  describe();
  (fields.querySelector("select") ?? close).focus();
}

/** What has been sent cannot be called back, so the dialog stays, or comes back, to say what happened. */
async function perform() {
  if (!asking || confirm.disabled) return;
  const [action, answer] = [ACTIONS[asking.name], api.act(asking.name, parameters(asking))];
  isUnderWay = fields.disabled = confirm.disabled = close.disabled = true;
  report("", "Under way. It can no longer be cancelled.");
  try {
    report("allowed", action.done(await answer));
    show("action-summary");
    show("action-warning");
    confirm.hidden = true;
  } catch (error) {
    const isRefusal =
      error instanceof api.Failure && (error.code !== undefined || (error.status > 0 && error.status < 500));
    const doubt = "It may or may not have been done. It is safe to confirm again.";
    report(
      isRefusal ? "denied" : "shadow",
      `${sentence(error)} ${isRefusal ? "This attempt changed nothing." : doubt}`,
    );
    fields.disabled = confirm.disabled = false;
  }
  isUnderWay = close.disabled = false;
  close.textContent = "Close";
  dialog.showModal();
  close.focus();
}

/** @param {() => void} onChange */
export function start(onChange) {
  form.addEventListener("input", describe);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    perform().then(onChange);
  });
  close.addEventListener("click", () => dialog.close());
  dialog.addEventListener("cancel", (event) => isUnderWay && event.preventDefault());
  addEventListener("popstate", () => isUnderWay || dialog.close());
}
