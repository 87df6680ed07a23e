// The choice of model, thinking, the system message and sampling. Each chat has its own, and a new one takes the latest.

import * as api from "./api.js";
import { byId, el, fill } from "./dom.js";

const fields = byId("settings").querySelectorAll("[name]");

export class Settings {
  #models = [];
  #thinks = null; // the server's --think or --no-think
  #values = {};

  constructor(changed) {
    const set = (name, value) => {
      this.#values[name] = value;
      localStorage.setItem("settings", JSON.stringify(this.#values));
      changed();
    };
    byId("model").onchange = (event) => {
      set("model", event.target.value);
      this.#draw();
    };
    byId("think").onclick = () => {
      set("think", !this.think);
      this.#draw();
    };
    byId("open-settings").onclick = () => {
      for (const field of fields) field.value = this.#values[field.name] ?? "";
      byId("settings").showModal();
    };
    for (const field of fields) {
      const value = () => (field.value === "" ? undefined : field.type === "number" ? field.valueAsNumber : field.value);
      field.addEventListener("input", () => field.checkValidity() && set(field.name, value()));
    }
  }

  static latest() {
    return JSON.parse(localStorage.getItem("settings")) ?? {};
  }

  /** The chat's model, or the first if the server no longer has that one. */
  get model() {
    return this.#models.find((model) => model.name === this.#values.model) ?? this.#models[0];
  }

  /** What to ask for. A model that can think is told whether to, so that the switch never shows what is not so. */
  get think() {
    if (this.model?.capabilities.includes("thinking")) return this.#values.think ?? this.#thinks ?? this.model.thinks;
  }

  show(values) {
    this.#values = values;
    this.#draw();
  }

  async fetchModels() {
    const { models, think } = await api.get("models");
    this.#thinks = think;
    if (JSON.stringify(models) !== JSON.stringify(this.#models)) {
      this.#models = models;
      fill(byId("model"), models.map(({ name }) => el("option", { value: name }, name)));
    }
    this.#draw();
    if (!models.length) throw new Error("This server has no model that can chat. “kvfold pull” downloads one.");
  }

  #draw() {
    byId("model").value = this.model?.name;
    byId("think").hidden = this.think === undefined;
    byId("think").setAttribute("aria-pressed", Boolean(this.think));
  }
}
