// The API key, which lasts as long as the tab.

import { recall, remember } from "../common/storage.js";

let key = recall("key");

export const apiKey = () => key;

export function setApiKey(value) {
  key = value;
  remember("key", value);
}

/** Tells keys' chats apart. It is 24 bits of FNV-1a, too few to give the key away, and "" for no key. */
export function keyTag() {
  const hash = [...key].reduce((sum, character) => Math.imul(sum ^ character.charCodeAt(0), 0x01000193), 0x811c9dc5);
  return key && (hash >>> 8).toString(16);
}
