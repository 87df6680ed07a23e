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
  const button = iconButton("copy", label, () => {
    // A phone that reaches the server over plain HTTP has no `navigator.clipboard`, and this works everywhere.
    const put = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", put);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", put);
    if (!copied) return notify("The browser did not allow copying.");
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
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
  const takeBack = () => {
    notify();
    undo();
  };
  const button = undo && el("button", { class: "pill", click: takeBack }, "Undo");
  byId("notice").className = undo ? "" : "fault";
  fill(byId("notice"), message ? [el("p", {}, message), button, iconButton("close", "Dismiss", () => notify())] : []);
}

export const count = (number) => number.toLocaleString("en");
export const size = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${Math.round(bytes / 1e6)} MB`);
export const duration = (seconds) => (seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`);
