// Decides which chat is on screen, and hands the controls' events to it.

import { byId } from "../common/dom.js";
import { chatsOf, deleteChat } from "../saved/database.js";
import { hideChatList, showChatList } from "../saved/list.js";
import { tabsChatId } from "../saved/saver.js";
import { draft, focusComposer, wireComposer } from "./composer.js";
import { isBlank, isEmpty, newChat, noQuestion } from "./conversation.js";
import { isOffered, onModelChosen } from "./models.js";
import { Session } from "./session.js";
import { onSettingsChange } from "./settings.js";

const BLANK_KEPT_MS = 7 * 24 * 3600 * 1000; // a blank chat holds only some tab's settings

let session = null;
let opening = null; // { owner } of the chats that are open, or are being read

wireComposer({
  onChange: (question) => session?.change({ draft: question }),
  onSend: () => session?.send(),
  onStop: () => session?.stop(),
});
onModelChosen((model) => session?.change({ model }));
onSettingsChange((settings) => session?.change({ settings }));
byId("send-all").addEventListener("click", () => {
  session.sendFrom(0);
  focusComposer();
});

byId("new-chat").addEventListener("click", () => {
  if (session?.chat.exchanges.length) {
    const question = draft(); // it moves along, as when it did not fit the old chat
    session.change({ draft: noQuestion() });
    show(successorOf(session.chat, question));
    session.change({});
  }
  focusComposer();
});

byId("show-chats").addEventListener("click", async () => {
  const chats = session ? await chatsOf(session.chat.owner) : [];
  if (!session) return;
  showChatList(chats.filter((chat) => !isBlank(chat)), session.chat.id, {
    onOpen: (chat) => chat.id === session.chat.id || show(chat),
    onDelete: (chat) => chat.id === session.chat.id && show(successorOf(chat), { discard: true }),
  });
});

export const noteWorkers = (workers) => session?.noteWorkers(workers);

/** A reloaded tab gets its own chat back. A new tab gets a new chat, with the latest settings. */
export async function openChats(owner) {
  if (opening?.owner === owner) return;
  if (opening) closeChats();
  const mine = (opening = { owner });
  const chats = await chatsOf(owner);
  if (opening !== mine) return;
  const own = chats.find(({ id }) => id === tabsChatId());
  const wasWriting = own?.exchanges.at(-1)?.answer.state === "writing";
  const typed = draft(); // before the chats had been read
  const chat = own ?? successorOf(chats[0] ?? { owner });
  if (!isEmpty(typed) && isEmpty(chat.draft)) chat.draft = typed;
  show(chat);
  // A duplicated tab has the same chat, and must not take the stream away from the first.
  if (wasWriting && performance.getEntriesByType("navigation")[0].type === "reload") session.resume();
  const hasFocus = document.activeElement.matches("header *, main *");
  if (!hasFocus && !matchMedia("(pointer: coarse)").matches) focusComposer(); // on a phone it raises the keyboard
  for (const old of chats.slice(1)) {
    if (old !== own && isBlank(old) && Date.now() - old.savedAt > BLANK_KEPT_MS) deleteChat(old.id);
  }
}

export function closeChats() {
  session?.close({ discard: true });
  session = opening = null;
  hideChatList();
}

function successorOf({ owner, model, settings }, question) {
  return newChat(owner, { model: isOffered(model) ? model : "", settings, draft: question });
}

function show(chat, closing) {
  session?.close(closing);
  session = new Session(chat);
}
