// Making and updating elements. A string is always text: nothing here parses markup.

const SVG = new Set(["svg", "path", "line"]);

/** h("a.tile.free", {href, style: {width}, onclick}, ...children). Whatever is null, undefined or false is left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style")
      for (const [property, each] of Object.entries(value)) element.style.setProperty(property, each);
    else if (name.startsWith("on")) element[name] = value;
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isGiven));
  return element;
}

/** Gives `parent` these children, and keeps the elements that it has: focus and selection outlast an update. */
export function fill(parent, ...children) {
  adopt(parent, h("div", {}, children));
}

export function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style")
      old.style.cssText = value; // The content policy forbids the attribute, but not this.
    else old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  adopt(old, fresh);
}

function adopt(parent, fresh) {
  const olds = [...parent.childNodes];
  const news = [...fresh.childNodes];
  news.forEach((child, n) => (n < olds.length ? morph(olds[n], child) : parent.append(child)));
  for (const extra of olds.slice(news.length)) extra.remove();
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;

/** Shows `data-tip` beside whatever is pointed at, or has the focus. Its first line is a heading. */
export function showTips(tip) {
  const show = (event) => {
    const target = event.target.closest?.("[data-tip]");
    tip.hidden = !target;
    if (!target) return;
    fill(
      tip,
      target.dataset.tip.split("\n").map((line) => h("div", line)),
    );
    const box = target.getBoundingClientRect();
    const left = (event.clientX ?? box.left + box.width / 2) - tip.offsetWidth / 2;
    const below = box.bottom + 8 + tip.offsetHeight < innerHeight;
    tip.style.left = `${Math.max(8, Math.min(left, innerWidth - tip.offsetWidth - 8)) + scrollX}px`;
    tip.style.top = `${(below ? box.bottom + 8 : box.top - 8 - tip.offsetHeight) + scrollY}px`;
  };
  addEventListener("pointerover", show);
  addEventListener("focusin", show);
  addEventListener("keydown", (event) => (tip.hidden ||= event.key === "Escape"));
  addEventListener("hashchange", () => (tip.hidden = true));
}
