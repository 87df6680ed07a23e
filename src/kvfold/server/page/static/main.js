// The page as a whole: which chat is open, and what happens to a message from the composer to the store.

import { Composer } from "./composer.js";
import { byId, count, el, fill, focusMessage, iconButton, notify } from "./dom.js";
import { watchMemory } from "./memory.js";
import { Reply } from "./reply.js";
import { Settings } from "./settings.js";
import * as store from "./store.js";
import * as tabs from "./tabs.js";
import { TurnView } from "./turn.js";

const SAVE_EVERY = 2000; // ms, while a reply is being written
const replies = new Map(); // by their chats' ids. A reply goes on while another chat is open.
const scroller = byId("scroller");
let chat = store.newChat(Settings.latest());
let views = [];
const edits = new Map(); // by a chat's id, the editor that was open when it was last drawn
let drawnId;
let draftTimer, listed;

const report = (error) => notify(error.message);
const draftKey = (of) => (of.turns.length ? of.id : "");
const save = (saved) => store.saveChat(saved).then(() => tabs.tellSaved(saved.id)).then(drawList).catch(report);

function saveDraft() {
  clearTimeout(draftTimer);
  draftTimer = null;
  store.saveDraft(draftKey(chat), composer.draft).catch(report);
}

/** Files make a draft too large to write at every key. */
function saveDraftSoon() {
  if (composer.draft.documents.length) draftTimer ??= setTimeout(saveDraft, 500);
  else saveDraft();
}

const settings = new Settings(() => {
  if (chat.turns.length) save(chat);
  drawControls();
});
const composer = new Composer({
  send: (draft) => ask(chat.turns.length, draft),
  editLast: () => replies.has(chat.id) || views.at(-1)?.edit(),
  cannotSee: () => settings.model && !settings.model.capabilities.includes("vision") && settings.model.name,
  changed: () => saveDraftSoon(),
});

/** Asks in place of the turn at `index` and those after it. If no reply comes, all is put back as it was. */
async function ask(index, message) {
  const [own, before, replaced] = [chat, chat.turns, chat.replaced];
  const isNew = index === before.length;
  if (replies.has(own.id)) return;
  if (tabs.writingElsewhere.has(own.id)) return notify("Another tab is writing a reply in this chat.");
  notify();
  tabs.tellWriting(own.id, true);
  if (isNew) composer.show();
  else views[index].editing = null;
  saveDraft();
  const turn = { asked: message.text, documents: message.documents, reply: "", thought: "", tree: { blocks: [], length: 0 } };
  own.began = before.length ? own.began : store.now();
  Object.assign(own, { turns: [...before.slice(0, index), turn], replaced: isNew ? null : before });
  history.replaceState(null, "", `#${own.id}`);

  let [savedAt, frame] = [performance.now(), null];
  const reply = new Reply(own, () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      if (own === chat && replies.get(own.id) === reply) following(() => views.at(-1).update(reply));
    });
    if ((turn.reply || turn.thought) && performance.now() > savedAt + SAVE_EVERY) {
      savedAt = performance.now();
      save(own);
    }
  });
  replies.set(own.id, reply);
  drawChat();
  focusMessage();
  if (isNew) save(own);
  try {
    if (!settings.model) await settings.fetchModels();
    own.settings.model = turn.model = settings.model.name;
    await reply.run(settings.think);
  } catch (error) {
    report(error);
  }
  replies.delete(own.id);
  tabs.tellWriting(own.id, false);
  if (!(turn.reply || turn.thought || turn.figures)) {
    return takeBack(Object.assign(own, { turns: before, replaced }), index, message);
  }
  save(own);
  if (own !== chat) return;
  following(() => {
    views.at(-1).update();
    drawControls();
  });
  byId("announcer").textContent = turn.reply;
}

/** Returns a message that got no reply to where it was written. */
async function takeBack(own, index, message) {
  const earlier = own.turns[index];
  save(own);
  if (earlier && (earlier.asked !== message.text || earlier.documents !== message.documents)) {
    edits.set(own.id, [index, message.text, message.documents]);
  }
  if (own === chat) {
    if (!own.turns.length) history.replaceState(null, "", "#");
    drawChat();
  }
  if (earlier) return;
  if (draftKey(own) === draftKey(chat)) return composer.restore(message);
  const { text = "", documents = [] } = (await store.loadDraft(draftKey(own))) ?? {};
  const draft = { text: `${message.text}\n\n${text}`.trim(), documents: [...message.documents, ...documents] };
  await store.saveDraft(draftKey(own), draft);
}

/** Undoing it again brings back the newer turns. */
function undoReplacement() {
  [chat.turns, chat.replaced] = [chat.replaced, chat.turns];
  save(chat);
  drawChat();
}

async function remove(id) {
  if (draftTimer) saveDraft();
  const gone = id === chat.id ? chat : await store.loadChat(id);
  const draft = await store.loadDraft(id);
  if (replies.has(id) || tabs.writingElsewhere.has(id)) return notify("Stop that chat's reply before you delete it.");
  await save({ ...gone, turns: [] });
  if (gone === chat) {
    history.replaceState(null, "", "#");
    await open("");
  }
  notify("The chat was deleted.", () => store.saveDraft(id, draft).then(() => save(gone)));
}

/** Keeps the end of the chat in sight, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function drawChat() {
  const reply = replies.get(chat.id);
  const open = views.findIndex((view) => view.editing);
  if (open >= 0) edits.set(drawnId, [open, ...views[open].editing()]);
  drawnId = chat.id;
  views = chat.turns.map((turn, index) => new TurnView(turn, (text, documents) => ask(index, { text, documents })));
  fill(byId("turns"), views.map((view) => view.element));
  for (const view of views) view.update(reply?.turn === view.turn ? reply : null);
  drawControls();
  scroller.scrollTop = scroller.scrollHeight;
  const [index, ...edited] = edits.get(chat.id) ?? [];
  edits.delete(chat.id);
  views[index]?.edit(...edited);
}

function drawControls() {
  const [isBusy, figures] = [replies.has(chat.id), chat.turns.findLast((turn) => turn.figures)?.figures];
  byId("welcome").hidden = chat.turns.length > 0;
  byId("export").disabled = !chat.turns.length;
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  byId("replaced").hidden = isBusy || !chat.replaced;
  byId("turns").classList.toggle("busy", isBusy);
  const limit = settings.model?.max_context;
  byId("context").textContent = figures && limit ? `${count(figures.prompt + figures.made)} of ${count(limit)} tokens` : "";
}

async function drawList() {
  const titles = await store.listChats();
  const key = JSON.stringify([location.hash, titles.map(({ id, title }) => [id, title])]);
  if (key === listed) return; // drawing it again would take the keyboard's focus from it
  listed = key;
  const row = ({ id, title }) => {
    const current = location.hash === `#${id}` && "page";
    const link = el("a", { href: `#${id}`, class: "row", "aria-current": current }, el("span", { dir: "auto" }, title));
    return el("li", {}, link, iconButton("close", `Delete ${title}`, () => remove(id).catch(report)));
  };
  fill(byId("chats"), titles.map(row));
}

async function open(id) {
  const found = replies.get(id)?.chat ?? (await store.loadChat(id).catch(report));
  const draft = await store.loadDraft(found ? id : "").catch(report);
  chat = found ?? store.newChat(Settings.latest());
  settings.show(chat.settings);
  composer.show(draft);
  focusMessage();
  drawChat();
}

async function route() {
  const id = location.hash.slice(1);
  if (draftTimer) saveDraft();
  notify();
  document.body.classList.toggle("in-memory", id === "memory");
  watchMemory(id === "memory");
  await open(id);
  await drawList().catch(report);
}

byId("stop").onclick = () => {
  replies.get(chat.id)?.stop();
  focusMessage();
};
byId("undo").onclick = undoReplacement;
byId("export").onclick = () => {
  const file = store.savedChat(chat, { ...settings.model?.chat_options, think: settings.think });
  const href = URL.createObjectURL(new Blob([file], { type: "application/json" }));
  el("a", { href, download: `chat-${chat.began.replace(/[-:]/g, "").replace("T", "-")}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
};
byId("sidebar").addEventListener("click", (event) => event.target.closest("a") && byId("sidebar").togglePopover(false));
onkeydown = (event) => {
  const isTaken = document.querySelector("dialog[open], :popover-open");
  if (event.key === "Escape" && !isTaken) replies.get(chat.id)?.stop();
};
onhashchange = route;
addEventListener("focus", () => settings.model && settings.fetchModels().catch(() => {})); // a message will report it
document.addEventListener("visibilitychange", () => {
  for (const reply of replies.values()) save(reply.chat);
  if (composer.draft.text || composer.draft.documents.length) saveDraft(); // another tab may have replaced it
});
tabs.onSavedElsewhere(async (id) => {
  if (id === chat.id && !replies.has(id)) {
    Object.assign(chat, (await store.loadChat(id)) ?? { turns: [] });
    settings.show(chat.settings);
    drawChat();
  }
  await drawList();
});

await route();
await settings.fetchModels().then(drawControls, report);
