import { closeChats, noteWorkers, openChats } from "./chat/chat.js";
import { offerModels } from "./chat/models.js";
import { byId } from "./common/dom.js";
import { GatewayError } from "./gateway/api.js";
import { onKeyEntered, showConnection } from "./gateway/connection.js";
import { keyTag, setApiKey } from "./gateway/key.js";
import { watchMesh } from "./gateway/watch.js";
import { showLoading } from "./mesh/loading.js";
import { clearMesh, markMeshStale, showMesh } from "./mesh/mesh.js";
import { chatsOf, deleteChatsOf } from "./saved/database.js";

const otherTabs = new BroadcastChannel(`tokenloom forgets a key for ${location.pathname}`);
let locked = false;

function showState(state) {
  locked = false;
  showConnection(null, locked);
  showMesh(state);
  showLoading(state.workers);
  offerModels(state.models);
  noteWorkers(state.workers);
  openChats(keyTag());
}

function showError(error) {
  // Only the gateway's own reply shows that it has taken the key.
  if (error.code) locked = error.code === "invalid_api_key";
  showConnection(error, locked);
  markMeshStale();
  showLoading([]);
  if (!locked) return openChats(keyTag());
  closeChats();
  clearMesh();
  offerModels([]);
}

function forgetKey() {
  const owner = keyTag();
  setApiKey("");
  showError(new GatewayError("", { code: "invalid_api_key" }));
  askAgain();
  return deleteChatsOf(owner); // in every tab, since each may just have saved
}

const askAgain = watchMesh(showState, showError);
onKeyEntered(askAgain);

byId("forget-key").addEventListener("click", async () => {
  const count = (await chatsOf(keyTag())).filter((chat) => chat.exchanges.length).length;
  if (count > 1 && !confirm(`Forget the key, and delete its ${count} chats from this browser?`)) return;
  otherTabs.postMessage(keyTag());
  forgetKey();
});
otherTabs.addEventListener("message", ({ data: owner }) => owner === keyTag() && forgetKey());

// A narrow window shows either the chat or the workers.
byId("toggle-workers").addEventListener("click", ({ currentTarget: toggle }) => {
  toggle.setAttribute("aria-pressed", document.body.classList.toggle("showing-workers"));
});
