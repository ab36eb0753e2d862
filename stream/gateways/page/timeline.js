// The latest seconds of a stream on a canvas: its level, its events, and lines of scores.

const BIN = 0.02; // seconds to a bar of the level
const KEPT = 30; // seconds
const PIXELS = 88; // to a second, on a wide screen

const style = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
export const tint = (line) => `score${line % 8}`;

export class Timeline {
  now = 0;
  speaking = null; // since when
  #peaks = new Map(); // by bin
  #events = [];

  /** Each of `stages` has a `name`, a `width`, and the `seconds` from one row to the next. */
  constructor(canvas, stages) {
    this.canvas = canvas;
    this.stages = stages.map((stage) => ({ ...stage, rows: new Map() }));
  }

  addAudio(samples, rate) {
    samples.forEach((sample, at) => {
      const bin = Math.floor((this.now + at / rate) / BIN);
      this.#peaks.set(bin, Math.max(this.#peaks.get(bin) ?? 0, Math.abs(sample)));
    });
    this.now += samples.length / rate;
    this.#forget(this.#peaks, BIN);
  }

  addScores({ stage, first, scores }) {
    const { rows, seconds } = this.stages.find(({ name }) => name === stage);
    scores.forEach((row, at) => rows.set(first + at, row));
    this.#forget(rows, seconds);
  }

  addEvent(event) {
    if (event.type === "speech_start") this.speaking = event.start;
    if (event.type === "speech") this.speaking = null;
    this.#events = [...this.#events.filter(({ end }) => end > this.now - KEPT), event];
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const pen = this.canvas.getContext("2d");
    this.canvas.width = width * devicePixelRatio;
    this.canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";

    const span = Math.max(width / PIXELS, 6), first = Math.max(this.now - span, 0);
    const x = (seconds) => ((seconds - first) / span) * width;
    const floor = height - 24, split = this.stages.length ? floor * 0.6 : floor;
    const paint = (colour, alpha, ...box) => {
      [pen.fillStyle, pen.globalAlpha] = [colour, alpha];
      pen.fillRect(...box);
      pen.globalAlpha = 1;
    };
    const [line, faint, speech, wave, keyword] = ["line", "faint", "speech", "wave", "keyword"].map(style);

    for (let second = Math.ceil(first); second < first + span; second++) {
      paint(line, 1, Math.round(x(second)), 0, 1, floor);
      pen.fillStyle = faint;
      if (x(second) < width - 36) pen.fillText(`${second} s`, x(second), floor + 16);
    }
    for (const y of [split, floor]) paint(line, 1, 0, Math.round(y), width, 1);

    const segments = this.#events.filter(({ type }) => type === "speech");
    if (this.speaking !== null) segments.push({ start: this.speaking, end: this.now });
    for (const { start, end } of segments) paint(speech, 0.11, x(start), 0, x(end) - x(start), floor);
    for (const [bin, peak] of this.#peaks) {
      if (bin * BIN < first) continue;
      const time = bin * BIN, size = Math.max(Math.min(peak, 1) ** 0.6 * (split - 28), 1);
      const spoken = segments.some(({ start, end }) => start <= time && time < end);
      paint(spoken ? speech : wave, 1, x(time), (split + 20 - size) / 2, x(first + BIN) * 0.75, size);
    }

    let lines = 0;
    for (const { rows, seconds, width: columns } of this.stages) {
      const all = [...rows.values()].flat(), [low, high] = [Math.min(0, ...all), Math.max(1, ...all)];
      const y = (score) => floor - 4 - ((score - low) / (high - low)) * (floor - split - 12);
      for (let column = 0; column < columns; column++) {
        pen.beginPath();
        for (const [row, scores] of rows) pen.lineTo(x((row + 1) * seconds), y(scores[column]));
        [pen.strokeStyle, pen.lineWidth, pen.lineJoin] = [style(tint(lines++)), 1.75, "round"];
        pen.stroke();
      }
    }

    pen.font = "600 12px system-ui, sans-serif";
    for (const { end, label } of this.#events.filter(({ type }) => type === "keyword")) {
      const size = pen.measureText(label).width + 14;
      paint(keyword, 1, x(end) - 2, 0, 2, floor);
      paint(keyword, 1, x(end) - size, 0, size, 20);
      pen.fillStyle = style("card");
      pen.fillText(label, x(end) - size + 7, 14);
    }
  }

  #forget(items, seconds) {
    for (const key of items.keys()) {
      if (key * seconds > this.now - KEPT) break;
      items.delete(key);
    }
  }
}
