// The editor for a camera's ignored areas, on the player's current frame.
import { getJson, postJson } from "./api.js";
import { createElement, createSignalSource, getElement, setText, showToast } from "./dom.js";
import { player, setPaused } from "./player.js";

const WIDTH = 1280;
const SNAP_DISTANCE = 0.015; // a corner this close to the frame's edge snaps to it
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const canvas = getElement("picture");
const nextSignal = createSignalSource();
const drawings = new Map(); // by camera, so that closing the dialog loses nothing
let camera, frame, areas; // the last of `areas` is the one being drawn
let crosshair = [0.5, 0.5];

export async function openAreasDialog() {
  const { video, playback } = player;
  if (!video)
    return showToast("First show a frame of the camera: choose an incident, or click its timeline");
  setPaused(true);
  const size = { width: WIDTH, height: Math.round((WIDTH * video.videoHeight) / video.videoWidth) };
  frame = createElement("canvas", size);
  frame.getContext("2d").drawImage(video, 0, 0, size.width, size.height);
  Object.assign(canvas, size);
  camera = playback.camera;
  if (!drawings.has(camera)) drawings.set(camera, [...(await getJson("areas", { camera })), []]);
  areas = drawings.get(camera);
  setText("areas-title", `Ignored areas of ${camera}`);
  getElement("areas-dialog").showModal();
  return refreshAreas();
}

function drawCanvas() {
  const context = canvas.getContext("2d");
  const toPixels = ([x, y]) => [x * canvas.width, y * canvas.height];
  context.drawImage(frame, 0, 0);
  Object.assign(context, { lineWidth: 4, strokeStyle: "#ffcc00", fillStyle: "#000a" });
  for (const corners of areas) {
    context.beginPath();
    for (const corner of corners) context.lineTo(...toPixels(corner));
    context.closePath();
    context.fill();
    context.stroke();
    for (const [x, y] of corners.map(toPixels)) context.strokeRect(x - 6, y - 6, 12, 12);
  }
  const [x, y] = toPixels(crosshair);
  context.fillStyle = "#ff3b30";
  context.fillRect(x - 20, y - 2, 40, 4);
  context.fillRect(x - 2, y - 20, 4, 40);
}

// The server writes the lines, since it knows what a site file accepts.
async function refreshAreas() {
  drawCanvas();
  const [signal, polygons] = [nextSignal(), areas.filter((corners) => corners.length > 2)];
  try {
    getElement("lines").value = await postJson("areas/lines", { camera, areas: polygons }, signal);
    setText("areas-problem", "");
  } catch (error) {
    if (signal.aborted) return;
    getElement("lines").value = "";
    setText("areas-problem", error.message);
  }
}

function addCorner() {
  areas
    .at(-1)
    .push(
      crosshair.map((value) => (value < SNAP_DISTANCE ? 0 : value > 1 - SNAP_DISTANCE ? 1 : value)),
    );
  refreshAreas();
}

function removeCorner() {
  if (!areas.at(-1).length && areas.length > 1) areas.pop();
  areas.at(-1).pop();
  refreshAreas();
}

const startNextArea = () => areas.at(-1).length > 2 && areas.push([]);

canvas.onclick = ({ offsetX, offsetY }) => {
  crosshair = [offsetX / canvas.clientWidth, offsetY / canvas.clientHeight];
  addCorner();
};

canvas.onkeydown = (event) => {
  const moveCrosshair = () => {
    const step = event.shiftKey ? 0.1 : 0.01;
    crosshair = crosshair.map((value, axis) =>
      Math.max(0, Math.min(1, value + step * ARROWS[event.key][axis])),
    );
    drawCanvas();
  };
  const action =
    event.key in ARROWS
      ? moveCrosshair
      : { " ": addCorner, Enter: startNextArea, Backspace: removeCorner }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
};

getElement("new-area").onclick = startNextArea;
getElement("remove-corner").onclick = removeCorner;
getElement("remove-areas").onclick = () => {
  areas.splice(0, areas.length, []);
  refreshAreas();
};
getElement("lines").onfocus = ({ target }) => target.select();
