// Draws a reply from the tree of elements that the server makes of its Markdown.

import { copyButton, el } from "./dom.js";

const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote table thead tbody tr th td strong em code span a br hr".split(" "));

/** Shows `tree`, and after it the text that has come since. Blocks that have not changed keep their selection. */
export function drawer(container) {
  const pending = el("span", { class: "pending" });
  let drawn = null;
  let keys = [];
  return (tree, text) => {
    if (tree !== drawn) {
      pending.remove();
      const fresh = tree.map((block) => JSON.stringify(block));
      let same = 0;
      while (same < keys.length && keys[same] === fresh[same]) same++;
      while (container.childNodes.length > same) container.lastChild.remove();
      for (const block of tree.slice(same)) container.append(build(block));
      [drawn, keys] = [tree, fresh];
    }
    pending.textContent = text;
    if (!text) pending.remove();
    else if (!pending.isConnected) lastBlock(container).append(pending);
  };
}

function lastBlock(container) {
  return [...container.querySelectorAll("p, h1, h2, h3, h4, h5, h6, li, th, td, pre")].at(-1) ?? container;
}

function build(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...nodes] = node;
  const children = nodes.map(build);
  if (tag === "pre") {
    const code = el("pre", { tabindex: 0, dir: "ltr" }, children);
    const caption = el("figcaption", {}, el("span", {}, attributes.lang), copyButton("Copy code", () => code.textContent));
    return el("figure", {}, caption, code);
  }
  if (tag === "a") {
    const href = /^(https?:\/\/|mailto:)/.test(attributes.href) && attributes.href;
    return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
  }
  const element = el(TAGS.has(tag) ? tag : "span", { class: attributes.class, start: attributes.start }, children);
  if (["p", "ul", "ol"].includes(tag)) element.dir = "auto";
  return tag === "table" ? el("div", { class: "wide", tabindex: 0 }, element) : element;
}
