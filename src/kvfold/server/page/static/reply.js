// Getting one reply from the server into a chat's last turn.

import * as api from "./api.js";
import { conversation } from "./store.js";

const SAMPLING = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens"];

/** A reply under way. Besides its turn, it has `prompt` and `prefilled` tokens and `secondsLeft`, once they are known. */
export class Reply {
  #controller = new AbortController();
  #firstProgress = null;
  #drawing = null;
  #nextDrawing = 0;

  constructor(chat, changed) {
    Object.assign(this, { chat, changed, turn: chat.turns.at(-1) });
  }

  stop() {
    this.#controller.abort();
  }

  /** Ends quietly if it is stopped. Whatever happens, the turn keeps what has come. */
  async run(think) {
    const { settings } = this.chat;
    const { began, messages, documents } = conversation(this.chat);
    const sampling = Object.fromEntries(SAMPLING.map((name) => [name, settings[name]]));
    const body = { model: this.turn.model, think, ...sampling, began, documents };
    Object.assign(body, { messages: messages.slice(0, -2), asked: this.turn.asked });
    try {
      for await (const event of api.chat(body, this.#controller.signal)) this.#take(event);
    } catch (error) {
      if (!this.#controller.signal.aborted) throw error;
    } finally {
      await this.#drawing;
      await this.#draw();
    }
  }

  #take({ prompt, prefilled, reply = "", thought = "", figures }) {
    this.prompt ??= prompt;
    if (prefilled) {
      // The first report includes what was cached, so the pace is measured from there.
      const [tokens, time] = (this.#firstProgress ??= [prefilled, performance.now()]);
      const pace = (performance.now() - time) / 1000 / (prefilled - tokens);
      Object.assign(this, { prefilled, secondsLeft: prefilled > tokens ? pace * (this.prompt - prefilled) : null });
    }
    Object.assign(this.turn, { reply: this.turn.reply + reply, thought: this.turn.thought + thought, figures });
    if (reply && !this.#drawing && performance.now() > this.#nextDrawing) {
      this.#drawing = this.#draw().finally(() => (this.#drawing = null));
    }
    this.changed();
  }

  /** The server parses Markdown, and has a model to run, so it is asked less often as the reply grows. */
  async #draw() {
    const { reply: text, tree } = this.turn;
    if (text.length === tree.length) return;
    const blocks = await api.post("markdown", JSON.stringify({ text })).catch(() => null);
    this.#nextDrawing = performance.now() + 120 + text.length / 20;
    // White space at the end is in no block, and has to be shown again in front of whatever follows it.
    if (blocks) this.turn.tree = { blocks, length: text.trimEnd().length };
    this.changed();
  }
}
