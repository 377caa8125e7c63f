// The message box, with its images, its buttons and the reason why a message came back.

import { byId, instantiate, setText } from "../common/dom.js";
import { prepareImage, thumbnail } from "./images.js";
import { seesImages } from "./models.js";

const form = byId("composer");
const message = byId("message");
const picker = byId("picker");
const send = byId("send");
const stop = byId("stop");
const remedy = byId("remedy");

let images = [];
let preparing = Promise.resolve();
let onChange;

export const draft = () => ({ text: message.value, images });
export const focusComposer = () => message.focus();
// Safari ends the composition before it reports the key that ended it, and marks that key only by this code.
export const isForIme = (event) => event.isComposing || event.keyCode === 229;

export function wireComposer(listeners) {
  onChange = () => listeners.onChange(draft());
  message.addEventListener("input", onChange);
  submitOnEnter(message);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    preparing.then(listeners.onSend);
  });
  // Each button takes the other's place, and would get the second half of a double click.
  send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  stop.addEventListener("click", (event) => event.detail > 1 || listeners.onStop());
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isForIme(event) && !event.target.closest("dialog, .editor")) listeners.onStop();
  });
}

/** On a touch screen Enter adds a line, since there is no Shift+Enter. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isForIme(event) || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export function showDraft(question) {
  message.value = question.text;
  showImages(question.images);
}

export function showBusy(busy) {
  const hadFocus = [send, stop].includes(document.activeElement);
  send.hidden = busy;
  stop.hidden = !busy;
  if (hadFocus) (busy ? stop : send).focus();
}

/** `offer` is { label, run }, for a button that mends the problem. */
export function showRefusal(problem, offer) {
  byId("refusal").hidden = !problem;
  setText(byId("refusal-cause"), problem);
  remedy.hidden = !offer;
  setText(remedy, offer?.label ?? "");
  remedy.onclick = offer?.run;
}

byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach([...picker.files]);
  picker.value = "";
});
message.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside that text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page to show the file
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}

function attach(files) {
  if (!seesImages()) return showRefusal("This model takes no images.");
  showRefusal("");
  for (const file of files) {
    preparing = preparing.then(() => prepareImage(file)).then((image) => {
      showImages([...images, image]);
      onChange();
    }, (error) => showRefusal(error.message));
  }
}

function showImages(shown) {
  images = shown;
  byId("attachments").replaceChildren(...images.map((image, index) => {
    const view = instantiate("attachment");
    view.root.prepend(thumbnail(image, index));
    view.remove.setAttribute("aria-label", `Remove image ${index + 1}`);
    view.remove.addEventListener("click", () => {
      showImages(images.toSpliced(index, 1));
      onChange();
      message.focus();
    });
    return view.root;
  }));
}
