// Makes nodes on the page equal to new ones with few changes, which keeps a selection, the focus
// and a scrolled code block as they are.

/** Patches the children of `parent` that follow `after`, or all of them if that is null. */
export function patchChildren(parent, wanted, after = null) {
  let present = after ? after.nextSibling : parent.firstChild;
  for (const node of [...wanted.childNodes]) {
    const next = present?.nextSibling;
    if (!present) parent.append(node);
    else if (present.nodeName !== node.nodeName) present.replaceWith(node);
    else if (node instanceof Text) patchText(present, node.data);
    else if (!present.isEqualNode(node)) patchElement(present, node);
    present = next;
  }
  while (present) {
    const surplus = present;
    present = present.nextSibling;
    surplus.remove();
  }
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

function patchElement(node, wanted) {
  for (const name of node.getAttributeNames()) {
    // A copy button shows its result for a moment, and then removes that itself.
    if (!wanted.hasAttribute(name) && name !== "data-result") node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, wanted);
}
