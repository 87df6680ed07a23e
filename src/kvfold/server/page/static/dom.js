// Making elements. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

/** An attribute that is a function listens to that event. False and missing values and children are left out. */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  fill(element, children);
  return element;
}

export function fill(element, children) {
  element.replaceChildren();
  for (const child of children.flat()) if (child) element.append(child);
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#icon-${name}`);
  svg.append(use);
  return svg;
}

export function iconButton(name, label, click) {
  return el("button", { type: "button", class: "icon", "aria-label": label, title: label, click }, icon(name));
}

export function copyButton(label, text) {
  const copied = () => {
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  };
  const button = iconButton("copy", label, () => copy(text()).then(copied, () => notify("The browser did not allow copying.")));
  return button;
}

/** A page that came over plain HTTP, as on a phone, has no `navigator.clipboard`. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const [field, focused] = [el("textarea", { class: "unseen", readonly: "" }, text), document.activeElement];
  document.body.append(field);
  field.focus();
  field.setSelectionRange(0, text.length);
  const done = document.execCommand("copy");
  field.remove();
  focused.focus();
  if (!done) throw new Error();
}

export function focusMessage() {
  if (!matchMedia("(pointer: coarse)").matches) byId("message").focus(); // a phone's keyboard would cover the reply
}

export function fitHeight(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

/** A bar with a part for each class, as wide as its share of the total. */
export function bar(total, parts) {
  const spans = Object.entries(parts).map(([name, amount]) => {
    const span = el("span", { class: name });
    span.style.width = `${(100 * amount) / total}%`;
    return span;
  });
  return el("span", { class: "bar", "aria-hidden": true }, spans);
}

/** Shows a message above the composer, or with none takes it down. `undo` makes it news and not a fault. */
export function notify(message, undo) {
  const dismiss = () => {
    notify();
    focusMessage();
  };
  const button = undo && el("button", { class: "pill", click: () => undo().then(dismiss) }, "Undo");
  byId("notice").className = undo ? "" : "fault";
  fill(byId("notice"), message ? [el("p", {}, message), button, iconButton("close", "Dismiss", dismiss)] : []);
  button?.focus();
}

export const count = (number) => number.toLocaleString("en");
export const size = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${Math.round(bytes / 1e6)} MB`);
export const duration = (seconds) => (seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`);
