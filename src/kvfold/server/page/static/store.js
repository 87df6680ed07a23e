// Chats as the browser keeps them, and as the file that `kvfold chat --resume` opens.
//
// Version 1 of the database has three stores, all keyed by a chat's id:
//   titles  {id, title, updated}, so that the list is drawn without reading any document
//   chats   {id, began, settings, turns: [{asked, documents, reply, thought, tree, model, figures}], replaced},
//           where `replaced` is the turns as they were before the latest edit or retry
//   drafts  {text, documents}: what is in the composer. A new chat's is under "".

const VERSION = 1;
const STORES = ["titles", "chats", "drafts"];
let database;

function open() {
  const opening = indexedDB.open("kvfold", VERSION);
  opening.onupgradeneeded = () => STORES.forEach((name) => opening.result.createObjectStore(name));
  return new Promise((resolve, reject) => {
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
}

/** Runs `work` in one transaction, and gives the result of the request that it returns. */
async function transact(mode, work, tries = 2) {
  try {
    const transaction = (await (database ??= open())).transaction(STORES, mode);
    const request = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    transaction.commit(); // Otherwise it waits for the page to hear of each request, and a reload meanwhile undoes it.
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    database = null; // Safari closes the connections of a tab in the background
    if (tries > 1) return transact(mode, work, tries - 1);
    throw new Error(`This browser cannot keep the chat, so export it if you need it (${error?.name}).`);
  }
}

export const loadChat = (id) => transact("readonly", ({ chats }) => chats.get(id));
export const loadDraft = (id) => transact("readonly", ({ drafts }) => drafts.get(id));
export const saveDraft = (id, draft) => transact("readwrite", ({ drafts }) => drafts.put(draft, id));

export async function listChats() {
  return (await transact("readonly", ({ titles }) => titles.getAll())).sort((a, b) => b.updated - a.updated);
}

/** A chat with no turns is removed. */
export async function saveChat(chat) {
  const { id, turns } = chat;
  await transact("readwrite", ({ titles, chats, drafts }) => {
    if (!turns.length) return [titles, chats, drafts].forEach((store) => store.delete(id));
    const title = [...(turns[0].asked.trim() || turns[0].documents[0].name).slice(0, 160)].slice(0, 80).join("");
    titles.put({ id, title, updated: Date.now() }, id);
    chats.put(chat, id);
  });
}

export function newChat(settings) {
  return { id: crypto.getRandomValues(new BigUint64Array(1))[0].toString(36), began: null, settings, turns: [] };
}

/** The local date and time, which a chat's template may print. */
export function now() {
  return new Date(Date.now() - 60_000 * new Date().getTimezoneOffset()).toISOString().slice(0, 19);
}

/** The fields of a saved chat that hold the conversation. The server takes the same ones. */
export function conversation({ began, settings, turns }) {
  const opening = settings.system ? [{ role: "system", content: settings.system }] : [];
  const exchanges = turns.flatMap(({ asked, reply }) => [
    { role: "user", content: asked },
    { role: "assistant", content: reply },
  ]);
  const documents = turns.flatMap((each, turn) =>
    each.documents.map(({ name, text, image }) => ({ turn, name, text, named: true, image })),
  );
  return { began, messages: [...opening, ...exchanges], documents };
}

export function savedChat(chat, options) {
  const fields = { version: 2, options, ...conversation(chat) };
  return JSON.stringify(fields, (_, value) => (typeof value === "string" ? value.toWellFormed() : value), 2) + "\n";
}
