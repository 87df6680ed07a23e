// What the page's tabs tell each other, so that one never writes over another's turns.

const channel = new BroadcastChannel("chats");
const writingHere = new Set();

/** The ids of the chats in which other tabs are writing replies. */
export const writingElsewhere = new Set();

export function tellSaved(id) {
  channel.postMessage({ saved: id });
}

export function tellWriting(id, isWriting) {
  writingHere[isWriting ? "add" : "delete"](id);
  channel.postMessage({ id, isWriting });
}

export function onSavedElsewhere(listener) {
  channel.onmessage = ({ data: { saved, id, isWriting } }) => {
    if (saved) listener(saved);
    else if (id) writingElsewhere[isWriting ? "add" : "delete"](id);
    else writingHere.forEach((each) => tellWriting(each, true)); // to a tab that has just opened
  };
  channel.postMessage({});
}

addEventListener("pagehide", () => writingHere.forEach((id) => tellWriting(id, false)));
