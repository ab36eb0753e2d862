// Starts and stops runs, and says how far they are. A result stays until the server has taken the next run.

import { $, because, clock, enable, fill, notify, onPress, write } from "./dom.js";
import { Run } from "./run.js";
import { watchServer } from "./server.js";
import { Microphone, Upload } from "./sources.js";
import { View } from "./view.js";

const LIVE_PAUSE = 25; // milliseconds between frames, while sound is recorded or played
const FILE_PAUSE = 200; // A file's run is drawn less often, since the server may need the same cores.
const WORTH_KEEPING = 60; // seconds of audio, from which leaving an unsaved result needs a confirmation

let run = null; // while one is under way
let view = null;
let frame = null; // the request for the next one
let pause = null; // the timer that will make that request

function start(source) {
  if (run) return refuse(source, "another run was under way");
  notify($("refusal"), "");
  view?.player.pause();
  run = new Run(source, onRunChanged);
  run.start($("model").value);
  draw();
}

function refuse({ name }, cause) {
  notify($("refusal"), because(`${name} was not run`, cause));
}

function onRunChanged() {
  const { ready, ended, result, source, failure } = run;
  if (ready && view?.result !== result) {
    const focused = document.activeElement;
    view = new View(result, redraw);
    draw();
    // The focus may have been on a word or a button of the last result.
    if (!focused.getClientRects().length) $("timeline").focus({ preventScroll: true });
  }
  if (!ended) return redrawAfter(source.live ? LIVE_PAUSE : FILE_PAUSE);
  if (!ready) refuse(source, failure ?? "it has no audio");
  run = null;
  draw(); // A hidden tab gets no frames, but its title must tell that the run has ended.
}

function redraw() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    draw();
  });
}

function redrawAfter(milliseconds) {
  pause ??= setTimeout(() => {
    pause = null;
    redraw();
  }, milliseconds);
}

function draw() {
  const { state, activity, share = 0, level = 0 } = run ? progressOf(run) : outcomeOf(view?.result);
  write($("state"), ($("state").dataset.state = state));
  write($("activity"), activity);
  document.title = state === "Ready" ? "Voxloom" : `${state} · Voxloom`;
  $("level").hidden = !run?.source.live;
  $("progress").hidden = !run || run.source.live;
  fill($("level"), level);
  fill($("progress"), share);
  for (const id of ["choose", "microphone"]) enable($(id), !run && $("model").value);
  enable($("stop"), run);
  view?.draw();
  if (view?.player.playing) redrawAfter(LIVE_PAUSE);
}

function progressOf({ source, result, ready, finishing }) {
  if (!ready && !source.sent) return { state: "Starting", activity: source.name };
  if (!ready) return { state: "Sending", activity: source.name, share: source.sent / source.file.size };
  const { seconds, duration, read, behind, peaks } = result;
  if (!source.live) {
    const total = duration ?? source.seconds;
    const share = total ? seconds / total : read / source.file.size;
    const activity = clock(seconds, 0) + (total ? ` of ${clock(Math.max(total, seconds), 0)}` : "");
    // Whisper takes audio minutes ahead of its words, so it can be busy long after the file's end.
    const state = finishing && share > 0.999 ? "Finishing" : "Running";
    return { state, activity, share: Math.min(share, 0.99) };
  }
  if (finishing) return { state: "Finishing", activity: "Stop again to give up the last results." };
  const late = behind.seconds && seconds < behind.at + 3;
  const note = late ? ` · The server is ${behind.seconds.toFixed(1)} s behind. Nothing is lost.` : "";
  const level = 1 + Math.log10(Math.max(0, ...peaks.slice(-5))) / 3; // The meter begins at -60 dB.
  return { state: "Listening", activity: clock(seconds) + note, level };
}

function outcomeOf(result) {
  if (!result) return { state: "Ready", activity: "Open a file, drop one here, or record." };
  const activity = `${result.source.name} · ${clock(result.seconds)}`;
  return { state: result.complete ? "Complete" : "Partial", activity };
}

const hasFiles = ({ dataTransfer }) => dataTransfer.types.includes("Files");

// Left alone, a browser would open a dropped file in place of the page.
document.ondragover = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.remove("dropping");
  const { files } = event.dataTransfer;
  if (files.length === 1) start(new Upload(files[0]));
  else notify($("refusal"), "Drop one file at a time.");
};

onPress($("microphone"), () => start(new Microphone()));
onPress($("choose"), () => $("file").click());
onPress($("stop"), () => run.stop());
$("file").onchange = ({ target }) => {
  if (target.files.length) start(new Upload(target.files[0]));
  target.value = ""; // The same file can then be chosen again.
};
onbeforeunload = (event) => {
  if (run || (view?.result.seconds > WORTH_KEEPING && !view.saving.saved)) event.preventDefault();
};
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
watchServer(draw);
