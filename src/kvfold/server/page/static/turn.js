// One turn of a chat on the page: what was asked, the reply, and its figures.

import { bar, copyButton, count, duration, el, fill, fitHeight, icon, iconButton } from "./dom.js";
import { drawer } from "./markdown.js";

export function documentChip({ name, image }, remove) {
  // A browser knows an image's format by its bytes, whatever type the address gives.
  const picture = image ? el("img", { src: `data:image/png;base64,${image}`, alt: "" }) : icon("file");
  return el("li", {}, picture, el("span", { title: name }, name), remove && iconButton("close", `Remove ${name}`, remove));
}

/** Whether a key is meant for an input method. Safari shows that only by the key's code. */
const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Enter submits, except on a phone, whose keyboard has no other way to start a line. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event) || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export class TurnView {
  #asking = el("div", { class: "asking" });
  #thought = el("p", { dir: "auto" });
  #summary = el("summary");
  #thinking = el("details", {}, this.#summary, this.#thought);
  #reply = el("div", { class: "reply" });
  #status = el("div", { class: "status" });
  #draw = drawer(this.#reply);
  editing = null; // while the editor is open, a function that gives what it holds

  /** `ask(text, documents)` replaces this turn and the later ones. */
  constructor(turn, ask) {
    Object.assign(this, { turn, ask });
    this.element = el("article", {}, this.#asking, this.#thinking, this.#reply, this.#status);
    this.#showAsked();
  }

  /** `live` is the reply that is being written into this turn, if any. */
  update(live) {
    const { reply, thought, tree } = this.turn;
    this.#thinking.hidden = !thought;
    this.#summary.textContent = live && !reply ? "Thinking…" : "Thoughts";
    if (this.#thought.textContent !== thought) this.#thought.textContent = thought;
    this.#draw(tree.blocks, live ? reply.slice(tree.length) : reply.slice(tree.length).trimEnd());
    this.element.setAttribute("aria-busy", Boolean(live));
    fill(this.#status, !live ? this.#footer() : reply || thought ? [] : progress(live));
  }

  edit(text = this.turn.asked, documents = this.turn.documents) {
    const field = el("textarea", { "aria-label": "Edit message", dir: "auto", keydown: submitOnEnter }, text);
    const chips = documents.map((gone) => documentChip(gone, () => this.edit(field.value, documents.filter((each) => each !== gone))));
    const cancel = () => this.#showAsked().focus();
    const submit = (event) => {
      event.preventDefault();
      if (field.value.trim() || documents.length) this.ask(field.value, documents);
    };
    const buttons = [el("button", { type: "button", class: "pill", click: cancel }, "Cancel"), el("button", { class: "pill primary" }, "Send")];
    const keydown = (event) => {
      event.stopPropagation();
      if (event.key === "Escape" && !isComposing(event)) cancel();
    };
    this.editing = () => [field.value, documents];
    fill(this.#asking, [el("form", { submit, keydown, input: () => fitHeight(field) }, el("ul", { class: "documents" }, chips), field, el("div", {}, buttons))]);
    fitHeight(field);
    field.focus();
    field.setSelectionRange(text.length, text.length);
  }

  #showAsked() {
    const { asked, documents } = this.turn;
    this.editing = null;
    const button = iconButton("edit", "Edit", () => this.edit());
    const chips = el("ul", { class: "documents" }, documents.map((each) => documentChip(each)));
    fill(this.#asking, [chips, el("div", { class: "asked" }, button, asked && el("p", { dir: "auto" }, asked))]);
    return button;
  }

  #footer() {
    const { asked, documents, reply, figures, model } = this.turn;
    const buttons = [copyButton("Copy reply", () => reply), iconButton("retry", "Retry", () => this.ask(asked, documents))];
    if (!figures) return [buttons, el("span", { class: "figures" }, "Stopped")].flat();
    const { prompt, cached, made, drafted, accepted, prefill, decode, cut } = figures;
    const facts = [
      [bar(prompt, { cached, computed: prompt - cached }), `${count(cached)} of ${count(prompt)} tokens cached`],
      `first token in ${prefill.toFixed(prefill < 1 ? 2 : 1)} s`,
      decode > 0 && `${((made - 1) / decode).toFixed(1)} tokens/s`,
      drafted > 0 && `${count(accepted)} of ${count(drafted)} drafts kept`,
      cut && el("strong", {}, "Cut short by the longest reply or the context"),
    ];
    return [...buttons, el("span", { class: "figures", title: model }, facts.map((fact) => fact && el("span", {}, fact)))];
  }
}

function progress({ prompt, prefilled = 0, secondsLeft }) {
  if (!prompt) return [el("span", { class: "waiting" }, "Getting the model ready…")];
  const left = secondsLeft ? `, about ${duration(secondsLeft)} left` : "";
  const text = `Reading ${prefilled ? `${count(prefilled)} of ` : ""}${count(prompt)} tokens${left}`;
  const range = { role: "progressbar", "aria-label": "Reading", "aria-valuenow": prefilled, "aria-valuemax": prompt };
  return [el("div", { class: "progress", ...range }, bar(prompt, { cached: prefilled }), text)];
}
