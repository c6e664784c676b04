// The commands, with their buttons and keyboard shortcuts.
import { openAreasDialog } from "./areas.js";
import { promptForAuthor } from "./author.js";
import {
  addIncident,
  clearDecision,
  decideIncident,
  downloadDecisions,
  downloadHandover,
  openHandoverDialog,
  saveNote,
  undoLastChange,
} from "./decisions.js";
import { createElement, getElement } from "./dom.js";
import { turnPage } from "./list.js";
import { clearMarks, setMark } from "./marks.js";
import { cycleSpeed, getPlayhead, player, setPaused, toggleFullScreen } from "./player.js";
import {
  getCursor,
  getRange,
  resetZoom,
  selectPosition,
  timeline,
  zoomBy,
  zoomToCursor,
} from "./timeline.js";
import { beginNavigation } from "./url_state.js";
import { seekBy, showRecording, stepIncident } from "./viewer.js";

function moveAlongTimeline(direction) {
  if (!timeline.data) return;
  const [start, stop] = getRange();
  selectPosition((getCursor() ?? start) + (direction * (stop - start)) / 20, { direction });
}

function focusTimeInput() {
  getElement("time").focus();
  getElement("time").select();
}

function playRecording() {
  const playhead = getPlayhead();
  if (!playhead) return;
  beginNavigation();
  return showRecording(playhead.footage, playhead.seconds);
}

// `isRepeatable` allows key repeat and double clicks. No command that writes has it.
const COMMANDS = [
  { id: "confirm", keys: ["C"], help: "Confirm", run: () => decideIncident("confirmed") },
  { id: "reject", keys: ["R"], help: "Reject", run: () => decideIncident("rejected") },
  {
    id: "undo",
    keys: ["U"],
    help: "Undo your last decision, note or added incident",
    run: undoLastChange,
  },
  { id: "clear", keys: ["X"], help: "Clear this incident's decision", run: clearDecision },
  { keys: ["N"], help: "Write a note; Enter saves it", run: () => getElement("note").focus() },
  {
    id: "next",
    keys: ["J", "ArrowDown"],
    help: "Next incident",
    run: () => stepIncident(1),
    isRepeatable: true,
  },
  {
    id: "previous",
    keys: ["K", "ArrowUp"],
    help: "Previous incident",
    run: () => stepIncident(-1),
    isRepeatable: true,
  },
  { id: "play", keys: ["Space"], help: "Play or pause", run: () => setPaused(!player.isPaused) },
  { id: "back", keys: ["ArrowLeft"], help: "Back 5 s", run: () => seekBy(-5), isRepeatable: true },
  {
    id: "forward",
    keys: ["ArrowRight"],
    help: "Forward 5 s",
    run: () => seekBy(5),
    isRepeatable: true,
  },
  { keys: [","], help: "Back 0.2 s", run: () => seekBy(-0.2), isRepeatable: true },
  { keys: ["."], help: "Forward 0.2 s", run: () => seekBy(0.2), isRepeatable: true },
  { id: "speed", keys: ["S"], help: "Speed", run: cycleSpeed, isRepeatable: true },
  { id: "fullscreen", keys: ["F"], help: "Full screen", run: toggleFullScreen },
  {
    id: "around",
    keys: ["V"],
    help: "Play on in the recording",
    run: playRecording,
  },
  {
    keys: ["PageUp"],
    help: "Back along the timeline",
    run: () => moveAlongTimeline(-1),
    isRepeatable: true,
  },
  {
    keys: ["PageDown"],
    help: "Forward along the timeline",
    run: () => moveAlongTimeline(1),
    isRepeatable: true,
  },
  { id: "zoom-in", keys: ["+", "="], help: "Zoom in", run: () => zoomBy(2), isRepeatable: true },
  { id: "zoom-out", keys: ["-"], help: "Zoom out", run: () => zoomBy(0.5), isRepeatable: true },
  { id: "zoom-here", keys: ["Z"], help: "Zoom to this minute", run: zoomToCursor },
  { id: "zoom-all", keys: ["0"], help: "Show all of the day's footage", run: resetZoom },
  {
    id: "mark-start",
    keys: ["I"],
    help: "Mark the start of a missed incident",
    run: () => setMark("start"),
  },
  { id: "mark-end", keys: ["O"], help: "Mark its end", run: () => setMark("end") },
  { id: "add", keys: ["A"], help: "Add it; with no marks, 2 s on either side", run: addIncident },
  { id: "unmark", keys: ["Escape"], help: "Drop the marks, or leave a field", run: clearMarks },
  { keys: ["/"], help: "Go to the filters", run: () => getElement("camera").focus() },
  {
    keys: ["T"],
    help: "Go to the timeline's camera and day",
    run: () => getElement("timeline-camera").focus(),
  },
  { keys: ["G"], help: "Type a time to go to", run: focusTimeInput },
  { id: "hand-over", keys: ["H"], help: "Hand over", run: openHandoverDialog },
  { id: "areas", keys: ["E"], help: "Draw ignored areas", run: openAreasDialog },
  { id: "download", keys: ["D"], help: "Download decisions.csv", run: downloadDecisions },
  { id: "more", keys: ["?"], help: "This list", run: () => getElement("more-dialog").showModal() },
  { id: "import", run: () => getElement("upload").click() },
  { id: "name", run: promptForAuthor },
  { id: "pack", run: downloadHandover },
  { id: "save-note", run: saveNote },
  { id: "earlier-page", run: () => turnPage(-1), isRepeatable: true },
  { id: "later-page", run: () => turnPage(1), isRepeatable: true },
];

// Whether the focused element handles `key` itself.
function isKeyHandledBy(target, key) {
  if (target.matches("select, input:not([type=range]), textarea")) return true;
  return key === "Space" && target.matches("summary");
}

function handleKey(event) {
  const key =
    event.key === " " ? "Space" : event.key.length === 1 ? event.key.toUpperCase() : event.key;
  if (event.repeat && key === "Enter") return event.preventDefault(); // it would click a button again
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]"))
    return;
  if (event.isComposing || (key === "Enter" && event.target === getElement("time"))) return;
  if (key === "Enter" && event.target === getElement("note")) return saveNote();
  if (isKeyHandledBy(event.target, key))
    return ["Escape", "Enter"].includes(key) && event.target.blur();
  const command = COMMANDS.find(({ keys }) => keys?.includes(key));
  if (!command) return;
  event.preventDefault();
  if (command.isRepeatable || !event.repeat) command.run();
}

export function registerCommands() {
  document.addEventListener("keydown", handleKey);
  for (const { id, run, isRepeatable } of COMMANDS.filter(({ id }) => id)) {
    getElement(id).addEventListener("click", ({ detail, currentTarget }) => {
      if (currentTarget.ariaDisabled !== "true" && (isRepeatable || detail < 2)) run();
    });
  }
  for (const { keys, help } of COMMANDS.filter(({ keys }) => keys)) {
    getElement("keys").append(
      createElement("dt", {}, ...keys.flatMap((key) => [createElement("kbd", {}, key), " "])),
      createElement("dd", {}, help),
    );
  }
}
