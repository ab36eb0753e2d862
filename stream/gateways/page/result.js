// All that a run has given. Nothing is ever dropped from it.

import { Recording } from "./recording.js";

export const PEAK_SECONDS = 0.02;
const MAX_WIDTH = 8; // A stage with more scores than this is not drawn.

export class Result {
  id = ""; // of the stream
  rate = 0;
  seconds = 0; // of audio so far
  duration = null; // of a file, if its format tells
  read = 0; // bytes of a file that have been decoded
  behind = { seconds: 0, at: 0 }; // by how much the server was late, and where in the audio

  peaks = [];
  speaking = null; // since when
  interim = ""; // the words that may still change
  transcripts = [];
  events = []; // those that are finished, apart from transcripts
  warnings = new Set();
  unknownWords = new Set();
  records = []; // the JSON of each event that `voxloom score` would list, as it came
  subtitles = { srt: [], vtt: [] };
  input = new Recording(); // It stays empty for a file that the browser can play.
  cleaned = new Recording();

  ended = false;
  failure = null; // why it is partial

  constructor(source, model) {
    this.source = source;
    this.model = model;
    this.stages = model.stages
      .filter(({ width, gated }) => width <= MAX_WIDTH && !gated)
      .map((stage) => ({ ...stage, scores: [], low: 0, high: 1 })); // The rows follow one another.
  }

  get complete() {
    return this.ended && !this.failure;
  }

  addSamples(samples, rate) {
    this.input.add(samples);
    this.peaks.push(samples.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 0) / 32768);
    this.seconds += samples.length / rate;
  }

  /** Takes a message of /stream, and the JSON that it came as. */
  add(message, json) {
    switch (message.type) {
      case "ready":
        return Object.assign(this, { id: message.id, rate: message.rate });
      case "progress":
        return this.#addProgress(message);
      case "scores":
        return this.#addScores(message);
      case "audio":
        return this.cleaned.add(message.samples);
      case "subtitles":
        return ["srt", "vtt"].forEach((format) => this.subtitles[format].push(message[format]));
      case "behind":
        return (this.behind = { seconds: message.seconds, at: this.seconds });
      case "speech_start":
        return (this.speaking = message.start);
      case "partial":
        return (this.interim = message.text);
      case "unknown_word":
        return this.unknownWords.add(message.label);
      case "warning":
        return this.warnings.add(message.text);
      default:
        if ("start" in message) this.#addEvent(message, json);
    }
  }

  end(failure) {
    Object.assign(this, { ended: true, failure });
  }

  #addProgress({ seconds, duration, read, peaks, audio }) {
    Object.assign(this, { seconds, duration, read });
    for (const peak of peaks) this.peaks.push(peak);
    if (audio) this.input.add(fromBase64(audio));
  }

  #addScores({ stage: name, scores }) {
    const stage = this.stages.find((each) => each.name === name);
    for (const score of scores.flat()) {
      stage.scores.push(score);
      stage.low = Math.min(stage.low, score);
      stage.high = Math.max(stage.high, score);
    }
  }

  #addEvent(event, json) {
    this.records.push(json);
    if (event.type === "speech") this.speaking = null;
    if (event.type !== "transcript") return this.events.push(event);
    this.interim = "";
    if (event.words?.length) this.transcripts.push(event);
  }
}

function fromBase64(text) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return bytes;
}
