// The view of the loaded models, and of the memory that their weights and pages take.

import * as api from "./api.js";
import { bar, byId, count, duration, el, fill, size } from "./dom.js";

const LABELS = { weights: "Weights", active: "Pages in use", cached: "Pages cached" };
let timer, shown;

export function watchMemory(on) {
  clearTimeout(timer);
  byId("memory").hidden = !on;
  if (on) refresh();
}

async function refresh() {
  const state = document.hidden && shown ? null : await api.get("memory").catch((error) => ({ fault: error.message }));
  if (state && JSON.stringify(state) !== shown) {
    shown = JSON.stringify(state);
    fill(byId("loaded"), state.fault ? [el("p", {}, state.fault)] : view(state));
  }
  clearTimeout(timer);
  if (!byId("memory").hidden) timer = setTimeout(refresh, 1500);
}

function view({ loaded, budget }) {
  if (!loaded.length) return [el("p", {}, "No model is loaded. One loads when it is first asked for.")];
  const taken = loaded.reduce((sum, model) => sum + model.weight_bytes + model.kv_bytes, 0);
  const summary = `Weights and pages take ${size(taken)}${budget ? ` of a budget of ${size(budget)}` : ""}.`;
  const largest = Math.max(...loaded.map((model) => model.weight_bytes + model.kv_bytes));
  return [el("p", {}, summary), loaded.map((model) => card(model, largest))];
}

function card(model, scale) {
  const parts = { weights: model.weight_bytes, active: model.kv_active_bytes, cached: model.kv_bytes - model.kv_active_bytes };
  const share = (part, whole) => whole > 0 && `${Math.round((100 * part) / whole)}%`;
  const facts = {
    "Limit on pages": model.kv_memory > 0 && size(model.kv_memory),
    Context: `${count(model.context)} tokens`,
    "Prompts found cached": share(model.cached_tokens, model.prompt_tokens),
    "Drafts kept": share(model.accepted_tokens, model.drafted_tokens),
  };
  const idle = model.seconds_left === null ? "Stays loaded" : `Unloads in ${duration(model.seconds_left)}`;
  const state = model.running + model.waiting ? `${model.running} running, ${model.waiting} waiting` : idle;
  const fact = (label, value, kind) => value && el("div", {}, el("dt", { class: kind }, label), el("dd", {}, value));
  return el(
    "section",
    {},
    el("header", {}, el("h2", {}, model.name, model.replica && ` on replica ${model.replica}`), el("span", {}, state)),
    bar(scale, parts),
    el(
      "dl",
      {},
      Object.entries(parts).map(([kind, bytes]) => fact(LABELS[kind], size(bytes), kind)),
      Object.entries(facts).map(([label, value]) => fact(label, value)),
    ),
  );
}
