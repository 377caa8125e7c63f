// Says whether the gateway answers, and asks for a key when it wants one.

import { byId, setText } from "../common/dom.js";
import { apiKey, setApiKey } from "./key.js";

const badge = byId("connection");
const problem = byId("problem");
const keyForm = byId("key-form");
const keyInput = byId("key");
const keyProblem = byId("key-problem");

export function onKeyEntered(listener) {
  keyForm.addEventListener("submit", (event) => {
    event.preventDefault();
    setApiKey(keyInput.value.trim());
    keyInput.value = "";
    setText(keyProblem, "");
    listener();
  });
}

/** `error` is null when all is well. */
export function showConnection(error, locked) {
  const refused = error?.code === "invalid_api_key";
  const [label, tone] = refused ? ["Locked", "warning"] : error ? ["Reconnecting", "bad"] : ["Live", "good"];
  setText(badge, label);
  badge.dataset.tone = tone;
  problem.hidden = refused || !error;
  setText(problem, problem.hidden ? "" : error.message);
  setText(keyProblem, refused && apiKey() ? "The gateway refused that key." : "");
  byId("forget-key").hidden = !apiKey();
  document.body.classList.toggle("locked", locked);
  if (locked === !keyForm.hidden) return;
  keyForm.hidden = !locked;
  if (locked) keyInput.focus();
}
