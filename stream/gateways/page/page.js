// Sends the microphone or a file to /stream, and shows what comes back. All of that stays text.

import { Timeline, tint } from "./timeline.js";

const MAX_LINES = 8; // a stage with more scores than this is not drawn
const MAX_EVENTS = 200;
const MAX_TEXT = 5000; // characters
const MAX_UNSENT = 1 << 22; // bytes

const $ = (id) => document.getElementById(id);
const copy = (id) => $(id).content.firstElementChild.cloneNode(true);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const clock = (seconds) => new Date(seconds * 1000).toISOString().slice(seconds < 3600 ? 14 : 11, 21).replace(/^0/, "");

let token = new URLSearchParams((location.hash || location.search).slice(1).replaceAll("+", "%2B")).get("token") ?? "";
let models = [];
let timeline = new Timeline($("timeline"), []);
let stop = null; // ends the stream that is running
let offline = false, drawing = false, again = false, fading;

function address(path) {
  const url = new URL(path, location.href);
  if (token) url.search = `token=${encodeURIComponent(token)}`;
  return url;
}

function notify(text, seconds) {
  clearTimeout(fading);
  if (seconds) fading = setTimeout(notify, 1000 * seconds, "");
  $("notice").textContent = text;
  $("notice").hidden = !text;
}

function fill(meter, share) {
  meter.ariaValueNow = Math.round(100 * Math.min(Math.max(share, 0), 1));
  meter.style.setProperty("--share", `${meter.ariaValueNow}%`);
}

function show(state) {
  if ($("state").textContent !== state) $("state").textContent = $("state").dataset.kind = state;
  $("stop").hidden = !stop;
  $("model").disabled = Boolean(stop);
  for (const id of ["microphone", "choose"]) $(id).hidden = Boolean(stop);
}

// Each source gives its samples to `take` from `start` on, and calls `end` if it runs out.

async function microphone(audio) {
  if (!navigator.mediaDevices) throw new Error("A browser gives the microphone only to localhost, or over HTTPS.");
  const untouched = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  await audio.audioWorklet.addModule("capture.js");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: untouched }).catch((error) => {
    throw new Error(`The microphone cannot be used: ${error.message}.`);
  });
  const node = new AudioWorkletNode(audio, "capture", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });
  const [track] = stream.getTracks();
  return {
    name: track.label || "Microphone",
    start(take, end) {
      node.port.onmessage = ({ data }) => take(data);
      track.onended = end;
      audio.createMediaStreamSource(stream).connect(node);
    },
    stop() {
      node.port.onmessage = null;
      track.stop();
    },
  };
}

async function recording(audio, file) {
  const buffer = await audio.decodeAudioData(await file.arrayBuffer()).catch(() => {
    throw new Error(`This browser cannot read ${file.name} as audio.`);
  });
  // A copy, since Firefox empties a buffer's own arrays once it plays.
  const mixed = new Float32Array(buffer.length);
  for (let n = 0; n < buffer.numberOfChannels; n++) {
    buffer.getChannelData(n).forEach((sample, at) => (mixed[at] += sample / buffer.numberOfChannels));
  }
  let timer, sent = 0;
  return {
    name: file.name,
    start(take, end) {
      const player = new AudioBufferSourceNode(audio, { buffer }), began = performance.now();
      player.connect(audio.destination);
      player.start();
      timer = setInterval(() => {
        const played = Math.floor(((performance.now() - began) / 1000) * buffer.sampleRate);
        const due = Math.min(played, sent + 2 * buffer.sampleRate, buffer.length);
        take(mixed.subarray(sent, due));
        if ((sent = due) === buffer.length) end();
      }, 20);
    },
    stop: () => clearInterval(timer),
  };
}

async function listen(open) {
  const audio = new AudioContext();
  let source, socket, finished = false, ending = false;
  const end = (stop = () => {
    source?.stop();
    if (ending) return;
    ending = true;
    if (audio.state !== "closed") audio.close();
    fill($("level"), 0);
    if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type: "end" }));
    else if (socket) socket.close();
    else done("Ready");
  });
  const done = (state) => {
    if (stop === end) stop = null;
    if (!stop) show(state);
  };
  notify("");
  show("Starting");
  try {
    source = await open(audio);
  } catch (error) {
    if (stop === end) notify(error.message);
  }
  if (!source || stop !== end) return end();

  const model = models.find(({ name }) => name === $("model").value);
  const stages = prepare(model);
  socket = new WebSocket(address("stream").href.replace("http", "ws"));
  socket.onopen = () => {
    const want = stages.length ? ["events", "scores"] : ["events"];
    socket.send(JSON.stringify({ type: "start", model: model.name, rate: audio.sampleRate, want, stages, live: true }));
    source.start(take, end);
  };
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    finished ||= message.type === "end" || message.type === "error";
    if (message.type === "ready") $("source").textContent = `${source.name} · ${message.id}`;
    else receive(message);
    redraw();
  };
  socket.onclose = () => {
    const asked = ending && !timeline.now; // stopped before it had connected
    end();
    if (!finished && !asked) notify("The connection to the gateway was lost.");
    done("Ended");
  };

  function take(samples) {
    if (socket.bufferedAmount > MAX_UNSENT) {
      notify("The audio cannot be sent as fast as it comes.");
      return end();
    }
    socket.send(Int16Array.from(samples, (x) => Math.max(-32768, Math.min(32767, Math.round(x * 32768)))));
    timeline.addAudio(samples, audio.sampleRate);
    const power = samples.reduce((sum, x) => sum + x * x, 0) / (samples.length || 1);
    fill($("level"), Math.max(1 + Math.log10(power) / 6, $("level").ariaValueNow / 100 - 0.03)); // from -60 dB
    redraw();
    $("clock").textContent = clock(timeline.now);
    show(timeline.speaking === null ? "Listening" : "Speech");
  }
}

/** Clears the page for a model, and returns the names of the stages that it will draw. */
function prepare(model) {
  const stages = model.stages.filter(({ width, gated }) => width <= MAX_LINES && !gated);
  const lines = stages.flatMap(({ name, width }) =>
    Array.from({ length: width }, (_, n) =>
      width === 1 ? name : width === model.keywords.length ? model.keywords[n] : `${name} ${n}`));
  $("legend").replaceChildren(...lines.map((name, line) => {
    const item = Object.assign(document.createElement("li"), { textContent: name });
    item.style.setProperty("--tint", `var(--${tint(line)})`);
    return item;
  }));
  for (const id of ["events", "said", "partial"]) $(id).replaceChildren();
  $("words").hidden = model.subject !== "words";
  timeline = new Timeline($("timeline"), stages);
  redraw();
  return stages.map(({ name }) => name);
}

function receive(message) {
  const { type, text } = message;
  if (type === "error") return notify(`The stream ended: ${message.message}.`);
  if (type === "behind") return notify(`The server is ${message.seconds.toFixed(1)} s behind. Nothing is lost.`, 3);
  if (type === "warning") notify(`Warning: ${text}`); // It stays in the list of events too.
  if (type === "scores") return timeline.addScores(message);
  if (type === "partial" || type === "transcript") {
    $("partial").textContent = type === "partial" ? text : "";
    if (type === "transcript") $("said").textContent = `${$("said").textContent} ${text}`.slice(-MAX_TEXT);
    $("text").scrollTop = $("text").scrollHeight;
  }
  if (!("start" in message) || type === "partial" || text === "") return;
  timeline.addEvent(message);
  if (type === "speech_start") return;
  const item = copy("event"), [time, kind, detail] = item.children, { start, end = start, label, score } = message;
  time.textContent = clock(start);
  kind.textContent = type === "keyword" ? "wake word" : type;
  kind.dataset.kind = type;
  detail.textContent = text ?? (label ? [label, score?.toFixed(2)].filter(Boolean).join(" · ") : `${(end - start).toFixed(2)} s`);
  item.dataset.start = start; // a segment is told when it ends, so after a wake word within it
  $("events").insertBefore(item, [...$("events").children].find((other) => other.dataset.start <= start) ?? null);
  $("events").children[MAX_EVENTS]?.remove();
}

function worker({ address, slots, free, used, load }) {
  const item = copy("worker"), [head, meter, detail] = item.children;
  fill(meter, Math.max(used, 1 - free / slots));
  meter.classList.toggle("strained", meter.ariaValueNow > 80 || load?.behind > 0);
  head.children[0].textContent = address.replace("tcp://", "");
  head.children[1].textContent = `${meter.ariaValueNow}% full`;
  detail.textContent = count(slots - free, "stream") + (load?.behind ? `, ${load.behind} behind` : "");
  return item;
}

async function refresh() {
  try {
    const response = await fetch(address("status"));
    $("login").hidden = response.status !== 401;
    if (response.status === 401) return token && notify("That token is wrong.");
    if (!response.ok) throw new Error(await response.text());
    const status = await response.json(), first = !models.length;
    models = status.models;
    for (const { name } of models) {
      if (![...$("model").options].some(({ value }) => value === name)) $("model").add(new Option(name, name));
    }
    if (first && models.length) prepare(models[0]);
    $("microphone").disabled = $("choose").disabled = !models.length;
    $("workers").replaceChildren(...status.workers.map(worker));
    if (offline) notify("");
    offline = false;
  } catch (error) {
    offline = true;
    notify(error instanceof TypeError ? "The gateway does not answer." : `The gateway says: ${error.message}`);
  }
  setTimeout(refresh, 1000);
}

/** About 30 times a second at most, and not at all in a hidden tab. */
function redraw() {
  again = true;
  if (drawing) return;
  drawing = true;
  requestAnimationFrame(() => {
    again = false;
    timeline.draw();
    setTimeout(() => {
      drawing = false;
      if (again) redraw();
    }, 25);
  });
}

$("microphone").onclick = () => listen(microphone);
$("choose").onclick = () => $("file").click();
$("file").onchange = ({ target }) => {
  const [file] = target.files;
  if (file) listen((audio) => recording(audio, file));
  target.value = "";
};
$("stop").onclick = () => stop();
$("model").onchange = ({ target }) => prepare(models.find(({ name }) => name === target.value));
$("login").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  notify("");
  refresh();
};
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
refresh();
