// The note field. A typed note is stored in this browser, by incident, until it is saved.
import { UserError } from "./api.js";
import { getElement, setText, showToast } from "./dom.js";

const MAX_NOTE_LENGTH = 2000; // in code points, as the server counts
const field = getElement("note");
let incidentId = null; // to which the field's text belongs

const getStorageKey = (id) => `ctxviolence-note-${id}`;
const getDraft = (id) => localStorage.getItem(getStorageKey(id)) ?? "";

function formatLengthError(note) {
  const { length } = [...note];
  return length > MAX_NOTE_LENGTH
    ? `The note has ${length} characters, and the limit is ${MAX_NOTE_LENGTH}`
    : "";
}

function drawNoteState() {
  const note = field.value.trim();
  setText("note-state", note && (formatLengthError(note) || "This note is not saved yet"));
}

function setDraft(id, text) {
  if (text) localStorage.setItem(getStorageKey(id), text);
  else localStorage.removeItem(getStorageKey(id));
  if (id === incidentId && field.value !== text) field.value = text;
  drawNoteState();
}

// Shows the draft of the incident `id`, which may be null.
export function bindNoteField(id) {
  if (id === incidentId) return;
  if (incidentId && field.value.trim())
    showToast("Your note is not saved yet. It stays with the incident that you left");
  incidentId = id;
  field.value = id ? getDraft(id) : "";
  drawNoteState();
}

// Throws if the note is too long to save.
export function readNote() {
  const note = field.value.trim();
  if (formatLengthError(note)) throw new UserError(`Not saved. ${formatLengthError(note)}`);
  return note;
}

// Keeps whatever was typed while `note` was being saved.
export function removeSavedNote(id, note) {
  const draft = getDraft(id).trimStart();
  if (draft.startsWith(note)) setDraft(id, draft.slice(note.length).trimStart());
}

export function restoreNote(id, note) {
  if (note) setDraft(id, `${note} ${getDraft(id)}`.trimEnd());
}

field.oninput = () => incidentId && setDraft(incidentId, field.value);
