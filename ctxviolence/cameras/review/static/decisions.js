// Decisions, added incidents and file transfers. Each change is saved before the view advances.
import { downloadFile, postJson, sendRequest } from "./api.js";
import { requireAuthor } from "./author.js";
import { createSignalSource, getElement, setEnabled, setText, showToast } from "./dom.js";
import { formatDuration, formatStart } from "./format.js";
import { findNextUndecided, setStatus } from "./list.js";
import { clearMarks, getSelectedInterval } from "./marks.js";
import { readNote, removeSavedNote, restoreNote } from "./notes.js";
import { showFinished } from "./overview.js";
import { beginNavigation, readUrlState } from "./url_state.js";
import { showIncident, showUndecidedIncident, updateIncident, viewer } from "./viewer.js";

const HTTP_CONFLICT = 409;
const undoStack = []; // for each of this page's changes, a function that reverts it
const savedRevisions = new Map(); // by incident, the number of this page's latest decision
let isSaving = false;

const formatIncident = (incident) => `${incident.camera} · ${formatStart(incident)}`;

// Runs `action(author)`, unless another save is in progress.
async function runSave(action) {
  const author = await requireAuthor();
  if (!author) return showToast("Not saved: a change needs your name", { isError: true });
  if (isSaving)
    return showToast("Not saved: the last change is still being saved", { isError: true });
  isSaving = true;
  showToast("Saving…");
  try {
    return await action(author);
  } finally {
    isSaving = false;
    setEnabled("undo", undoStack.length);
  }
}

// The undone note returns to the note field, so that it is not lost.
function pushUndo({ id, history: [entry] }, previousVerdict) {
  const isNoteOnly = entry.note && entry.verdict === previousVerdict;
  savedRevisions.set(id, entry.number);
  undoStack.push(async (author) => {
    const incident = await (isNoteOnly
      ? postJson(`incidents/${id}/note-retractions`, { author: entry.author, number: entry.number })
      : sendDecision(id, {
          verdict: previousVerdict,
          author,
          expected_revision: savedRevisions.get(id),
        }));
    restoreNote(id, entry.note);
    if (readUrlState().incident !== id) beginNavigation();
    showIncident(id);
    showToast(`${isNoteOnly ? "Note undone" : "Undone"}: ${formatIncident(incident)}`);
  });
}

async function sendDecision(id, decision) {
  const incident = await postJson(`incidents/${id}/decisions`, decision);
  savedRevisions.set(id, incident.history[0].number);
  if (viewer.incident?.id === id) viewer.baseDecision = savedRevisions.get(id);
  setStatus(id, incident.decision ?? (incident.state === "alarm" ? "undecided" : "unlisted"));
  updateIncident(incident);
  return incident;
}

// Decides on the incident on the screen, with the note that has been typed.
async function recordDecision(verdict, successText) {
  const [displayed, note] = [viewer.incident, readNote()];
  const expectedRevision = viewer.baseDecision;
  return runSave(async (author) => {
    const incident = await sendDecision(displayed.id, {
      verdict,
      note,
      author,
      expected_revision: expectedRevision,
    }).catch((error) => {
      // Reopen it with the other decision, which the reviewer may then replace deliberately.
      if (error.status === HTTP_CONFLICT && viewer.incident?.id === displayed.id)
        showIncident(displayed.id);
      throw error;
    });
    pushUndo(incident, displayed.decision);
    removeSavedNote(displayed.id, note);
    showToast(`${successText}: ${formatIncident(displayed)}`);
    return incident;
  });
}

export async function decideIncident(verdict) {
  if (!viewer.canDecide) return;
  const incident = await recordDecision(
    verdict,
    verdict === "confirmed" ? "Confirmed" : "Rejected",
  );
  if (!incident || viewer.incident?.id !== incident.id) return;
  const next = findNextUndecided(incident.id);
  beginNavigation();
  return next ? showUndecidedIncident(next) : showFinished();
}

export const clearDecision = () => viewer.incident?.decision && recordDecision(null, "Undecided");

export function saveNote() {
  getElement("note").blur();
  return (
    viewer.incident &&
    getElement("note").value.trim() &&
    recordDecision(viewer.incident.decision, "Note saved")
  );
}

// Reverts this page's last change, whichever incident is displayed.
export function undoLastChange() {
  if (!undoStack.length) return showToast("There is nothing to undo");
  return runSave(async (author) => {
    const revert = undoStack.pop();
    try {
      await revert(author);
    } catch (error) {
      // If someone else has decided since, this step can never be undone, and must not block the rest.
      if (!(error.status < 500)) undoStack.push(revert);
      throw error;
    }
  });
}

setEnabled("undo", false);

export function addIncident() {
  const interval = getSelectedInterval();
  if (!interval) return showToast("First click a time on the timeline");
  return runSave(async (author) => {
    const { incident, problems } = await postJson("incidents", { ...interval, author });
    pushUndo(incident, null);
    clearMarks();
    const added = `Added: ${formatIncident(incident)}, ${formatDuration(incident.seconds)}`;
    showToast([added, ...problems].join(". "), { isError: problems.length > 0 });
  });
}

let handoverIncidentId = null; // the id of the incident for which the dialog was opened
const nextHandoverSignal = createSignalSource();

export function openHandoverDialog() {
  if (!viewer.incident?.clip_bytes) return;
  handoverIncidentId = viewer.incident.id;
  nextHandoverSignal();
  setText("handover-incident", formatIncident(viewer.incident));
  setText("packing", "");
  setEnabled("pack", true);
  getElement("handover-dialog").showModal();
}

export async function downloadHandover() {
  const blur = getElement("blur").checked;
  setText(
    "packing",
    blur ? "Finding the people in every frame. This may take a minute…" : "Packing…",
  );
  setEnabled("pack", false);
  const signal = nextHandoverSignal();
  try {
    await downloadFile(`media/incidents/${handoverIncidentId}.zip`, { blur }, signal);
    getElement("handover-dialog").close();
  } catch (error) {
    if (signal.aborted) return;
    setText("packing", `Nothing was downloaded. ${error.message}`);
    setEnabled("pack", true);
  }
}

// Closing the dialog cancels its download, which would otherwise arrive over another incident.
getElement("handover-dialog").onclose = ({ target }) => void (target.open || nextHandoverSignal());

export const downloadDecisions = () => downloadFile("api/decisions.csv");

getElement("upload").onchange = async ({ target }) => {
  const [body] = target.files;
  target.value = ""; // so that the same file can be chosen again
  await runSave(async (author) => {
    const options = { method: "POST", body, headers: { "Content-Type": "text/csv" } };
    const { decided, problems } = await (
      await sendRequest("api/decisions.csv", { author }, options)
    ).json();
    undoStack.push(() => showToast("An import cannot be undone", { isError: true }));
    const problemText = problems.length
      ? `. Problems: ${problems.length}, such as ${problems[0]}`
      : "";
    showToast(`Decided incidents: ${decided}${problemText}`, { isError: problems.length > 0 });
  });
};
