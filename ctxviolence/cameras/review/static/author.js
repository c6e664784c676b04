// The reviewer's name, which this browser stores and which is kept with each decision.
import { getElement } from "./dom.js";

const STORAGE_KEY = "ctxviolence-author";
const dialog = getElement("name-dialog");
let author = "";

function setAuthor(name) {
  // For the access log: a <video> element's requests can carry no other header.
  document.cookie = `ctxviolence-author=${encodeURIComponent(name.toWellFormed())}; SameSite=Strict`;
  author = name;
  getElement("name").textContent = name || "Your name";
}

// Resolves when the dialog closes, with or without a name.
export function promptForAuthor() {
  getElement("name-input").value = author;
  dialog.showModal();
  getElement("name-input").select();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

// Returns the name, after asking for it if there is none. It is empty if the reviewer gives none.
export async function requireAuthor() {
  if (!author) await promptForAuthor();
  return author;
}

setAuthor(localStorage.getItem(STORAGE_KEY) ?? "");
dialog.onsubmit = () => {
  setAuthor(getElement("name-input").value.trim());
  localStorage.setItem(STORAGE_KEY, author);
};
getElement("name-cancel").onclick = () => dialog.close();
