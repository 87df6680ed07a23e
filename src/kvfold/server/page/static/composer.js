// The box in which a message is written, with the files that will go with it.

import * as api from "./api.js";
import { byId, el, fill, fitHeight, focusMessage, notify } from "./dom.js";
import { documentChip, submitOnEnter } from "./turn.js";

const MAX_BYTES = 32 << 20; // the server's limit on a body
const MAX_IMAGE_BYTES = 20 << 20; // which grow by a third in base64

export class Composer {
  #field = byId("message");
  #documents = [];
  #reading = new Set();
  #drawn = [];

  /** `cannotSee()` gives the name of the chosen model if it reads no images. */
  constructor({ send, changed, editLast, cannotSee }) {
    Object.assign(this, { changed, cannotSee });
    const picker = byId("files");
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (!byId("send").disabled) send(this.draft);
    };
    byId("attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#attach([...picker.files]);
      picker.value = "";
    };
    this.#field.oninput = () => this.#touched();
    this.#field.onkeydown = (event) => {
      if (event.key !== "ArrowUp" || this.#field.value) return submitOnEnter(event);
      event.preventDefault();
      editLast();
    };
    document.onpaste = (event) => {
      // Cells or a paragraph that were copied come with a picture of themselves, and the text is what is meant.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    document.ondragover = document.ondragleave = document.ondrop = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", event.type === "dragover");
      if (event.type === "drop") this.#attach([...event.dataTransfer.files]);
    };
  }

  get draft() {
    return { text: this.#field.value, documents: this.#documents };
  }

  /** Shows another chat's draft. Files that are still being read were for the last one. */
  show({ text = "", documents = [] } = {}) {
    [this.#field.value, this.#documents] = [text, documents];
    this.#reading.clear();
    this.#draw();
  }

  /** Takes back a message that got no reply, in front of whatever has been typed since. */
  restore({ text, documents }) {
    this.#field.value = [text, this.#field.value].filter(Boolean).join("\n\n");
    this.#documents = [...documents, ...this.#documents];
    this.#touched();
  }

  async #attach(files) {
    const messages = [];
    notify();
    files.forEach((file) => this.#reading.add(file));
    this.#draw();
    for (const file of files) {
      try {
        const document = await this.#read(file, messages);
        if (this.#reading.has(file)) this.#documents = [...this.#documents, document];
        else messages.push(`${file.name} was not added, because you left its chat while it was being read.`);
      } catch (error) {
        messages.push(error.message);
      }
      this.#reading.delete(file);
      this.#touched();
    }
    if (messages.length) notify(messages.join("\n"));
  }

  async #read(file, messages) {
    const { name } = file;
    const tooLarge = (limit) => new Error(`${name} is larger than ${limit >> 20} MiB, which is the limit on this page`);
    if (file.size > MAX_BYTES) throw tooLarge(MAX_BYTES);
    const bytes = await file.arrayBuffer().catch(() => {
      throw new Error(`${name} cannot be read. If it is a folder, drop the files that are in it.`);
    });
    const { text, is_image, warnings } = await api.post(`file?${new URLSearchParams({ name })}`, bytes);
    messages.push(...warnings);
    if (!is_image) return { name, text };
    if (this.cannotSee()) throw new Error(`${name} is an image, and ${this.cannotSee()} cannot see images`);
    if (file.size > MAX_IMAGE_BYTES) throw tooLarge(MAX_IMAGE_BYTES);
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onload: resolve }).readAsDataURL(new Blob([bytes])));
    return { name, text, image: reader.result.split(",")[1] };
  }

  #touched() {
    this.#draw();
    this.changed();
  }

  #draw() {
    fitHeight(this.#field);
    byId("send").disabled = this.#reading.size > 0 || !(this.#field.value.trim() || this.#documents.length);
    if (this.#drawn[0] === this.#documents && this.#drawn[1] === this.#reading.size) return;
    this.#drawn = [this.#documents, this.#reading.size];
    const remove = (gone) => () => {
      this.#documents = this.#documents.filter((each) => each !== gone);
      this.#touched();
      focusMessage();
    };
    const reading = [...this.#reading].map(({ name }) => el("li", { class: "waiting" }, el("span", {}, `Reading ${name}…`)));
    fill(byId("attached"), [this.#documents.map((each) => documentChip(each, remove(each))), reading]);
  }
}
