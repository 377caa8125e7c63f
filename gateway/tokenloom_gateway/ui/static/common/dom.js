// Text from outside enters the page only as text nodes and attribute values, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, text = "") {
  const node = Object.assign(document.createElement(tag), { textContent: text });
  if (className) node.className = className;
  return node;
}

/** A copy of a template: its `root`, and each element with a data-slot under that name. */
export function instantiate(templateId) {
  const root = byId(templateId).content.firstElementChild.cloneNode(true);
  const slots = [...root.querySelectorAll("[data-slot]")].map((slot) => [slot.dataset.slot, slot]);
  return { root, ...Object.fromEntries(slots) };
}

/** Leaves equal text alone, which keeps a selection in it and keeps screen readers quiet. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Likewise for children. */
export function setChildren(parent, children) {
  const same = children.length === parent.children.length
    && children.every((child, index) => child === parent.children[index]);
  if (!same) parent.replaceChildren(...children);
}
