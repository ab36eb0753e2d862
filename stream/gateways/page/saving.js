// Copies a result's text, and saves it in the formats of `voxloom score`.

import { $, element, enable, onPress, write } from "./dom.js";

const URL_LIFETIME = 60_000; // milliseconds for a download to begin
const COPIED_LIFETIME = 4000; // milliseconds

const text = ({ transcripts }) => transcripts.map((each) => `${each.text}\n`).join("");

/** Adds the id and the spaces to each event's own JSON, since parsing it would turn 1.0 into 1. */
function jsonl({ source, records }) {
  const spaced = (json) => json.replace(/("(?:[^"\\]|\\.)*")|[,:]/g, (mark, string) => string ?? `${mark} `);
  return records.map((json) => `{"id": ${JSON.stringify(source.id)}, ${spaced(json.slice(1))}\n`);
}

const ofWords = (parts) => ({
  offered: ({ model }) => model.recogniser,
  filled: ({ transcripts }) => transcripts.length,
  parts,
});

// By suffix: whether a run can give the file, whether it has anything for it yet, and its content.
const FORMATS = {
  txt: ofWords((result) => [text(result)]),
  srt: ofWords(({ subtitles }) => subtitles.srt),
  vtt: ofWords(({ subtitles }) => subtitles.vtt),
  jsonl: { offered: ({ model }) => model.subject, filled: ({ records }) => records.length, parts: jsonl },
  "cleaned.wav": {
    offered: ({ model }) => model.audio,
    filled: ({ cleaned }) => cleaned.size,
    parts: ({ cleaned, rate }) => [cleaned.wav(rate)],
  },
  wav: {
    offered: ({ source }) => source.live,
    filled: ({ input }) => input.size,
    parts: ({ input, rate }) => [input.wav(rate)],
  },
};

export class Saving {
  saved = false; // whether anything has been copied or saved since the run ended
  #result;
  #buttons = [...$("saves").querySelectorAll("button")];

  constructor(result) {
    this.#result = result;
    for (const button of this.#buttons) {
      const { save } = button.dataset;
      button.hidden = !FORMATS[save ?? "txt"].offered(result);
      onPress(button, () => (save ? this.#save(save) : this.#copy()));
    }
  }

  draw() {
    for (const button of this.#buttons) {
      enable(button, FORMATS[button.dataset.save ?? "txt"].filled(this.#result));
    }
  }

  #save(suffix) {
    const { source, complete, ended } = this.#result;
    const href = URL.createObjectURL(new Blob(FORMATS[suffix].parts(this.#result)));
    element("a", { href, download: `${source.id}${complete ? "" : ".partial"}.${suffix}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), URL_LIFETIME);
    this.saved = ended;
  }

  async #copy() {
    const { complete, ended } = this.#result, copied = await copy(text(this.#result));
    const success = complete ? "Copied." : "Copied, but it is partial.";
    write($("copied"), copied ? success : "The browser does not allow copying.");
    setTimeout(write, COPIED_LIFETIME, $("copied"), "");
    this.saved ||= copied && ended;
  }
}

/** Over plain HTTP beyond loopback, a page has only the older way to the clipboard. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const copied = document.execCommand("copy");
  document.oncopy = null;
  return copied;
}
