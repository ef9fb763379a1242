// Elements are only ever built from nodes and text. The page's policy forbids parsing a string as markup.

export const $ = (id) => document.getElementById(id);

export function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

export function button(label, className, action) {
  const element = el("button", className, label);
  element.onclick = guarded(action, element);
  return element;
}

/** A handler that shows its failure, and does not run twice at once. */
export function guarded(action, control) {
  return async (event) => {
    event?.preventDefault();
    if (control?.ariaBusy) return;
    if (control) control.ariaBusy = "true";
    try {
      await action();
    } catch (error) {
      notify(error.message);
    } finally {
      if (control) control.ariaBusy = null;
    }
  };
}

/** Calls that come while it runs become one more run, so answers cannot arrive out of order. */
export function coalesced(action) {
  let running = null;
  let again = false;
  const run = async () => {
    try {
      while (again) {
        again = false;
        await action();
      }
    } finally {
      running = null;
    }
  };
  return () => {
    again = true;
    return (running ??= run());
  };
}

/** Make `parent` show `items`. Elements that stay are kept, and so is the focus in them. */
export function reconcile(parent, items, keyOf, create, update) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const wanted = new Set(items.map((item) => String(keyOf(item))));
  for (const [key, child] of old) if (!wanted.has(key)) child.remove();
  let next = parent.firstElementChild;
  for (const item of items) {
    const child = old.get(String(keyOf(item))) ?? create(item);
    child.dataset.key = keyOf(item);
    update?.(child, item);
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

let fading;
export function notify(message) {
  Object.assign($("notice"), { textContent: message, hidden: false });
  clearTimeout(fading);
  fading = setTimeout(() => ($("notice").hidden = true), 8000);
}

export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

export function confirmed(question, consequence, verb) {
  $("question").textContent = question;
  $("consequence").textContent = consequence;
  $("yes").textContent = verb;
  return ask($("confirm"));
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

/** The cost if a price is known, else the tokens. */
export function spent(cost, tokens) {
  if (cost != null) return `$${cost.toFixed(cost && cost < 0.1 ? 3 : 2)}`;
  return tokens ? `${compact.format(tokens)} tokens` : "";
}

/** Spell out the characters that would hide or reorder text which someone has to judge. */
export function revealed(text) {
  return text.replace(/[^\P{C}\n\t]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}
