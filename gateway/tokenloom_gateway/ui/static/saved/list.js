// The dialog that lists the saved chats.

import { byId, instantiate, setText } from "../common/dom.js";
import { deleteChat } from "./database.js";

const dialog = byId("chats");
const list = byId("chat-list");
const when = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const TITLE_CHARACTERS = 100;

dialog.addEventListener("click", ({ target }) => (target === dialog || target.id === "close-chats") && dialog.close());
dialog.addEventListener("close", () => list.replaceChildren());

export const hideChatList = () => dialog.close();

export function showChatList(chats, currentId, { onOpen, onDelete }) {
  list.replaceChildren(...chats.map((chat) => {
    const view = instantiate("chat-entry");
    const title = (chat.exchanges[0]?.question ?? chat.draft).text.trim().slice(0, TITLE_CHARACTERS) || "An image";
    setText(view.title, title);
    setText(view.time, when.format(chat.savedAt));
    view.open.setAttribute("aria-current", chat.id === currentId);
    view.open.addEventListener("click", () => {
      dialog.close();
      onOpen(chat);
    });
    view.remove.setAttribute("aria-label", `Delete ${title}`);
    view.remove.addEventListener("click", () => {
      view.root.remove();
      byId("close-chats").focus();
      onDelete(chat);
      deleteChat(chat.id);
    });
    return view.root;
  }));
  dialog.showModal();
}
