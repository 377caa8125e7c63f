// A worker has one colour, in the list and in every answer. page.css gives each number its hue.

const COLOURS = 8;
const colourByAddress = new Map();

export function paint(node, address) {
  if (!colourByAddress.has(address)) colourByAddress.set(address, colourByAddress.size % COLOURS);
  node.dataset.colour = colourByAddress.get(address);
  return node;
}
