// One stream to /stream, from its start to its end or to the cause of its failure.

import { handshakeFailure, openSocket, servedModel } from "./gateway.js";
import { Result } from "./result.js";
import { chosenSettings } from "./settings.js";

const MAX_UNSENT = 1 << 21; // bytes of a file that may wait in the socket
const DRAIN_POLL = 10; // milliseconds

export class Run {
  result = null;
  ready = false; // whether the server has taken the stream
  finishing = false; // whether all the audio has been sent
  ended = false;
  failure = null; // why it was refused, or why its result is partial
  #socket;
  #changed;
  #wake;

  /** `changed` is called whenever there is something new to show. */
  constructor(source, changed) {
    this.source = source;
    this.#changed = changed;
  }

  async start(modelName) {
    try {
      const model = await servedModel(modelName);
      const fields = this.ended ? null : await this.source.open();
      if (this.ended) return this.source.close(); // It was stopped meanwhile.
      this.result = new Result(this.source, model);
      this.#connect(startMessage(this.result, fields));
    } catch (error) {
      this.#end(error.message);
    }
  }

  /** A recording is finished, unless Stop is pressed again. A file is given up at once. */
  stop() {
    if (this.ready && this.source.live && !this.finishing) this.finish();
    else this.#end("you pressed Stop");
  }

  // Its source uses these.

  get backlog() {
    return this.#socket.bufferedAmount;
  }

  /** Returns whether the stream still takes audio. */
  send(audio) {
    if (this.finishing || this.#socket.readyState !== WebSocket.OPEN) return false;
    this.#socket.send(audio);
    this.#changed();
    return true;
  }

  /** A hidden tab's timers may fire only once a minute, so each message wakes this too. */
  async drained() {
    while (!this.ended && this.backlog > MAX_UNSENT) {
      await new Promise((resolve) => setTimeout((this.#wake = resolve), DRAIN_POLL));
    }
  }

  /** Ends the audio, and leaves the stream open for its last results. */
  finish(failure = null) {
    if (!this.send(JSON.stringify({ type: "end" }))) return;
    [this.finishing, this.failure] = [true, failure];
    this.source.close();
  }

  #connect(start) {
    const socket = (this.#socket = openSocket());
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }) => this.#receive(data);
    socket.onclose = async () => this.#end(await handshakeFailure());
    socket.onopen = async () => {
      socket.onclose = ({ reason }) => this.#end(reason || "the connection to the gateway was lost");
      socket.send(JSON.stringify(start));
      try {
        await this.source.send(this);
      } catch (error) {
        this.#end(error.message);
      }
    };
  }

  #receive(data) {
    if (this.ended) return;
    const message = typeof data === "string" ? JSON.parse(data) : { type: "audio", samples: data };
    if (message.type === "end") return this.#end(null);
    if (message.type === "error") return this.#end(message.message.replace(`${this.source.name}: `, ""));
    this.ready ||= message.type === "ready";
    this.result.add(message, data);
    this.#wake?.();
    this.#changed();
  }

  #end(failure) {
    if (this.ended) return;
    this.ended = true;
    this.failure ??= failure;
    this.result?.end(this.failure);
    this.source.close();
    this.#socket?.close();
    this.#changed();
  }
}

function startMessage({ source, model, stages }, { want, ...fields }) {
  const wanted = { events: true, scores: stages.length, audio: model.audio, subtitles: model.recogniser };
  return {
    type: "start",
    model: model.name,
    live: source.live,
    want: [...want, ...Object.keys(wanted).filter((name) => wanted[name])],
    stages: stages.map(({ name }) => name),
    settings: chosenSettings(model),
    ...fields,
  };
}
