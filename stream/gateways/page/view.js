// Shows one result: its notices, timeline, text and events, with its player and its buttons to save.

import { $, because, element, notify, write } from "./dom.js";
import { Log, playable } from "./log.js";
import { Player } from "./player.js";
import { Saving } from "./saving.js";
import { Timeline } from "./timeline.js";

export class View {
  #timeline;
  #text;
  #events;
  #words = []; // each with its `start` and its `span`
  #heard = null; // the span of the word that is being played

  constructor(result, redraw) {
    const { source, model, id } = (this.result = result);
    $("result").hidden = false;
    $("text").hidden = !model.recogniser;
    $("keys").hidden = !model.subject;
    write($("name"), source.name);
    write($("origin"), `${model.name} · ${id}`);
    this.player = new Player(result, redraw);
    this.saving = new Saving(result);
    const playFrom = (seconds) => this.player.playFrom(seconds);
    this.#timeline = new Timeline(result, playFrom, redraw);
    this.#text = new Log($("text"), source.live, playFrom);
    this.#events = new Log($("events"), source.live, playFrom);
  }

  draw() {
    const { failure, ended, complete, transcripts, interim, events } = this.result;
    notify($("partial"), failure && because("This result is partial", failure));
    notify($("warnings"), warnings(this.result).join("\n"));
    $("found").hidden = !events.length;
    $("interim").classList.toggle("changing", !ended);
    const tail = complete && !transcripts.length ? "No words were heard." : interim;
    this.#text.draw(transcripts, (each) => this.#sentence(each), () => write($("interim"), tail));
    this.#events.draw(events, description);
    this.player.draw();
    this.saving.draw();
    this.#timeline.draw(this.player.position);
    this.#highlight(this.player.position);
  }

  /** Finds the words in the text, which may join them with spaces or, as in Chinese, without. */
  #sentence({ text, words }) {
    const line = element("p", { dir: "auto" });
    let done = 0;
    for (const word of words) {
      const at = text.indexOf(word.text, done);
      if (at < 0) continue;
      const span = playable(element("span", {}, word.text), word.start);
      line.append(text.slice(done, at), span);
      this.#words.push({ start: word.start, span });
      done = at + word.text.length;
    }
    line.append(text.slice(done));
    return [line];
  }

  #highlight(position) {
    // A player rounds the time that it is sent to, so that may lie just before the word.
    const span = position && this.#words.findLast(({ start }) => start <= position + 0.001)?.span;
    if (span === this.#heard) return;
    this.#heard?.classList.remove("heard");
    span?.classList.add("heard");
    if (this.#heard && span) this.#text.follow(this.#heard, span);
    this.#heard = span;
  }
}

function warnings({ warnings, unknownWords }) {
  const unknown = `Hotwords are ignored where the model cannot spell them: ${[...unknownWords].join(", ")}`;
  return [...(unknownWords.size ? [unknown] : []), ...[...warnings].map((text) => `Warning: ${text}`)];
}

function description({ type, start, end, label, score }) {
  const kind = type === "keyword" ? "wake word" : type.replaceAll("_", " ");
  const length = label === undefined && end !== undefined && `${(end - start).toFixed(2)} s`;
  const detail = [label, score?.toFixed(2), length].filter(Boolean).join(" · ");
  return [element("span", { className: `tag ${type}` }, kind), element("bdi", {}, detail)];
}
