// Chats in IndexedDB, which unlike localStorage has room for images. chat/conversation.js gives their shape.

import { byId, setText } from "../common/dom.js";

// Raise it with any change to a chat's shape, and convert the old chats in `onupgradeneeded`.
// The browser then keeps an older page from opening the database.
const VERSION = 1;
const CHATS = "chats";

let opened;

export const chatsOf = async (owner) =>
  (await transact("readonly", (chats) => chats.index("owner").getAll(owner)))
    ?.sort((a, b) => b.savedAt - a.savedAt) ?? [];

export const deleteChat = (id) => transact("readwrite", (chats) => chats.delete(id));

export const deleteChatsOf = (owner) => transact("readwrite", (chats) => {
  const found = chats.index("owner").getAllKeys(owner);
  found.onsuccess = () => found.result.forEach((id) => chats.delete(id));
  return found;
});

/** If another tab has changed the chat since this one read it, this one's goes on under a new id. */
export const saveChat = (chat) => transact("readwrite", (chats) => {
  const stored = chats.get(chat.id);
  stored.onsuccess = () => {
    if (stored.result && stored.result.revision !== chat.revision) chat.id = newId();
    chats.put(Object.assign(chat, { revision: newId(), savedAt: Date.now() }));
  };
  chats.transaction.addEventListener("abort", () => (chat.revision = stored.result?.revision));
  return stored;
});

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Gives the result of the request that `use` returns. A failure is shown, and the page works on unsaved. */
async function transact(mode, use) {
  try {
    const transaction = (await (opened ??= open())).transaction(CHATS, mode);
    const request = use(transaction.objectStore(CHATS));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    if (mode === "readwrite") setText(byId("unsaved"), "");
    return request.result;
  } catch (error) {
    const cause = error?.name === "VersionError" ? "a newer release has saved the others" : error?.message || error?.name;
    setText(byId("unsaved"), `This browser is not saving the chat: ${cause}`);
  }
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(`tokenloom for ${location.pathname}`, VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore(CHATS, { keyPath: "id" }).createIndex("owner", "owner");
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      request.result.onversionchange = () => request.result.close();
      resolve(request.result);
    };
  });
}
