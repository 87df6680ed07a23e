// Talking to the server. Every failure is an Error whose message a person can read.

import { byId } from "./dom.js";

const GONE = "The server is not answering. Start it again with “kvfold serve”, and then try again.";
let asking = null;

export async function get(route) {
  return (await request(route)).json();
}

export async function post(route, body) {
  return (await request(route, { method: "POST", body })).json();
}

/** Yields the lines of a reply, as objects. The last has its `figures`. */
export async function* chat(body, signal) {
  const response = await request("chat", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(GONE);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.error) throw explained(event.error);
      yield event;
      if (event.figures) return;
    }
  }
}

async function request(route, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the server compares those of the key in UTF-8.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const response = await fetch(`page/${route}`, { ...options, headers }).catch(() => {
    throw new Error(GONE);
  });
  if (response.status === 401) {
    if (key === sessionStorage.getItem("key")) await (asking ??= askForKey(key).finally(() => (asking = null)));
    return request(route, options);
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw body.error ? explained(body.error) : new Error(`${GONE} (HTTP ${response.status})`);
}

function explained({ code, message }) {
  const advice = {
    context_length_exceeded: "This is more than the model can hold. Shorten it, remove a file, or start a new chat",
    request_too_large: "This is too large to send. Remove a file, or start a new chat",
  }[code];
  return Object.assign(new Error(advice ? `${advice} (${message}).` : message), { code });
}

/** The key lasts as long as the tab, since another program may serve this address later. */
function askForKey(refused) {
  const dialog = byId("sign-in");
  const field = dialog.querySelector("input");
  dialog.querySelector("p").textContent = refused ? "That is not the key." : "It is the one given to --api-key.";
  dialog.returnValue = field.value = "";
  dialog.showModal();
  return new Promise((resolve, reject) => {
    dialog.onclose = () => {
      if (!dialog.returnValue) return reject(new Error("The server needs its API key."));
      resolve(sessionStorage.setItem("key", field.value.trim()));
    };
  });
}
