// Copies text, and shows on the button that it has.

const SHOWN_MS = 1500;

export async function copy(text, button) {
  const copied = await write(text).then(() => true, () => false);
  button.dataset.result = copied ? "Copied" : "Could not copy";
  document.getElementById("announcement").textContent = button.dataset.result;
  setTimeout(() => delete button.dataset.result, SHOWN_MS);
}

async function write(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain http has only the older way, which copies from an event.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!copied) throw new Error("The browser refused to copy.");
}
