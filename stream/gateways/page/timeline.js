// A result's level, events and scores over time. The canvas holds only the stretch that is in view.

import { $, clock, element } from "./dom.js";
import { PEAK_SECONDS } from "./result.js";

const PIXELS = 88; // to a second
const AXIS = 24; // pixels of height for the times
const FLAG = 20; // pixels of height for a wake word's label
const SLACK = 4; // pixels from the end that still count as the end

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const tint = (line) => `score${line % 8}`;

export class Timeline {
  #result;
  #box = $("timeline");
  #canvas = this.#box.querySelector("canvas");
  #pen = this.#canvas.getContext("2d");
  #position = null; // of the player, when it was last drawn
  #first = 0; // the times at the edges of the view
  #last = 0;

  constructor(result, playFrom, redraw) {
    this.#result = result;
    this.#canvas.parentNode.style.width = 0;
    this.#canvas.onclick = ({ offsetX }) => playFrom(this.#first + offsetX / PIXELS);
    this.#box.onscroll = redraw;
    $("legend").replaceChildren(...lineNames(result).map((name, line) => {
      const item = element("li", {}, name);
      item.style.setProperty("--tint", `var(--${tint(line)})`);
      return item;
    }));
  }

  draw(position) {
    const { clientWidth: width, clientHeight: height } = this.#box;
    this.#canvas.style.width = `${width}px`;
    this.#scroll(position);
    this.#canvas.width = width * devicePixelRatio;
    this.#canvas.height = height * devicePixelRatio;
    this.#pen.scale(devicePixelRatio, devicePixelRatio);
    this.#first = this.#box.scrollLeft / PIXELS;
    this.#last = this.#first + width / PIXELS;

    const floor = height - AXIS, split = this.#result.stages.length ? Math.round(floor * 0.6) : floor;
    this.#drawAxis(floor);
    for (const y of [split, floor]) this.#paint(colour("line"), 0, y, width, 1);
    this.#drawLevel(split, floor);
    this.#drawScores(split + 8, floor - 4);
    this.#drawWakeWords(floor);
    if (position !== null) this.#paint(colour("ink"), this.#x(position) - 1, 0, 2, floor);
  }

  /** Keeps up with the end, and with the player, unless the reader has scrolled away from them. */
  #scroll(position) {
    const box = this.#box, { scrollLeft, scrollWidth, clientWidth } = box, { seconds, source } = this.#result;
    const atEnd = scrollWidth - clientWidth - scrollLeft < SLACK && (source.live || scrollLeft > 0);
    this.#canvas.parentNode.style.width = `${Math.ceil(seconds * PIXELS)}px`;
    if (atEnd && box.scrollWidth > scrollWidth) box.scrollLeft = box.scrollWidth;

    const visible = (time) => this.#first <= time && time <= this.#last;
    const jumped = Math.abs(position - this.#position) > 1;
    if (position !== null && !visible(position) && (jumped || visible(this.#position))) {
      box.scrollLeft = position * PIXELS - clientWidth / 8;
    }
    this.#position = position;
  }

  #drawAxis(floor) {
    const [line, faint] = ["line", "faint"].map(colour);
    this.#pen.font = "12px system-ui, sans-serif";
    for (let second = Math.floor(this.#first); second < this.#last; second++) {
      this.#paint(line, Math.round(this.#x(second)), 0, 1, floor);
      this.#pen.fillStyle = faint;
      this.#pen.fillText(clock(second, 0), this.#x(second), floor + 16);
    }
  }

  #drawLevel(split, floor) {
    const { peaks, speaking, seconds } = this.#result, [speech, wave] = ["speech", "wave"].map(colour);
    const segments = this.#inView("speech");
    if (speaking !== null) segments.push({ start: speaking, end: seconds });
    this.#pen.globalAlpha = 0.11;
    for (const { start, end } of segments) {
      this.#paint(speech, this.#x(start), 0, (end - start) * PIXELS, floor);
    }
    this.#pen.globalAlpha = 1;
    for (const bin of this.#indices(PEAK_SECONDS, peaks.length)) {
      const time = bin * PEAK_SECONDS, size = Math.max(peaks[bin] ** 0.6 * (split - FLAG - 8), 1);
      const spoken = segments.some(({ start, end }) => start <= time && time < end);
      const top = (split + FLAG - size) / 2;
      this.#paint(spoken ? speech : wave, this.#x(time), top, 0.75 * PEAK_SECONDS * PIXELS, size);
    }
  }

  #drawScores(top, bottom) {
    const pen = this.#pen;
    let line = 0;
    for (const { scores, seconds, width, low, high } of this.#result.stages) {
      const y = (score) => bottom - ((score - low) / (high - low)) * (bottom - top);
      for (let column = 0; column < width; column++) {
        pen.beginPath();
        for (const row of this.#indices(seconds, scores.length / width)) {
          pen.lineTo(this.#x((row + 1) * seconds), y(scores[row * width + column]));
        }
        Object.assign(pen, { strokeStyle: colour(tint(line++)), lineWidth: 1.75, lineJoin: "round" });
        pen.stroke();
      }
    }
  }

  #drawWakeWords(floor) {
    this.#pen.font = "600 12px system-ui, sans-serif";
    for (const { end, label } of this.#inView("keyword")) {
      const right = this.#x(end), size = this.#pen.measureText(label).width + 14;
      this.#paint(colour("keyword"), right - 2, 0, 2, floor);
      this.#paint(colour("keyword"), right - size, 0, size, FLAG);
      this.#pen.fillStyle = colour("card");
      this.#pen.fillText(label, right - size + 7, 14);
    }
  }

  #inView(type) {
    const visible = ({ start, end }) => end >= this.#first && start <= this.#last;
    return this.#result.events.filter((event) => event.type === type && visible(event));
  }

  /** Of `count` values that lie `step` seconds apart, yields the indices of those in view. */
  *#indices(step, count) {
    const end = Math.min(Math.ceil(this.#last / step), count);
    for (let index = Math.max(Math.floor(this.#first / step) - 1, 0); index < end; index++) yield index;
  }

  #x(seconds) {
    return (seconds - this.#first) * PIXELS;
  }

  #paint(style, ...box) {
    this.#pen.fillStyle = style;
    this.#pen.fillRect(...box);
  }
}

function lineNames({ stages, model: { keywords } }) {
  return stages.flatMap(({ name, width }) => {
    if (width === 1) return [name];
    return width === keywords.length ? keywords : Array.from({ length: width }, (_, n) => `${name} ${n}`);
  });
}
