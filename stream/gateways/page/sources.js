// The two sources of a run's audio. `open` gives their fields of the `start` message, `send` feeds the
// run, and `close` lets go of what they hold.

import { playableSeconds } from "./player.js";
import { PEAK_SECONDS } from "./result.js";

const SLICE = 1 << 18; // bytes of a file in one message
const MAX_BACKLOG = 1 << 22; // bytes of the microphone that may wait to be sent

export class Microphone {
  live = true;
  name = "Microphone";
  id = `recording-${timestamp()}`;
  #context;
  #stream;

  async open() {
    if (!navigator.mediaDevices) {
      throw new Error("a browser gives the microphone only to localhost, or over HTTPS");
    }
    const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
    this.#stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
      throw new Error(`the microphone cannot be used (${error.message})`);
    });
    this.name = this.#stream.getTracks()[0].label || this.name;
    this.#context = new AudioContext();
    await this.#context.audioWorklet.addModule("capture.js");
    return { rate: this.#context.sampleRate, want: [] };
  }

  send(run) {
    const capture = new AudioWorkletNode(this.#context, "capture", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { seconds: PEAK_SECONDS },
    });
    capture.port.onmessage = ({ data }) => {
      if (run.backlog > MAX_BACKLOG) run.finish("the audio could not be sent as fast as it came");
      if (run.send(data)) run.result.addSamples(data, this.#context.sampleRate);
    };
    this.#stream.getTracks()[0].onended = () => run.finish("the microphone was disconnected");
    this.#context.createMediaStreamSource(this.#stream).connect(capture);
  }

  close() {
    this.#stream?.getTracks().forEach((track) => track.stop());
    if (this.#context?.state !== "closed") this.#context?.close();
  }
}

/** Its bytes go as they are, so that the server decodes them as `voxloom score` does. */
export class Upload {
  live = false;
  seconds = null; // its length, if the browser can play it
  sent = 0; // bytes

  constructor(file) {
    this.file = file;
    this.name = file.name;
    this.id = file.name.replace(/(?<=.)\.[^.]+$/, "");
  }

  get playable() {
    return this.seconds !== null;
  }

  async open() {
    const { name, size } = this.file;
    this.seconds = await playableSeconds(this.file);
    return { name, size, want: this.playable ? ["progress"] : ["progress", "input"] };
  }

  async send(run) {
    while (this.sent < this.file.size) {
      const slice = await this.file.slice(this.sent, this.sent + SLICE).arrayBuffer().catch(() => {
        throw new Error("it is a folder, or has been moved or changed");
      });
      if (!run.send(slice)) return;
      this.sent += slice.byteLength;
      await run.drained();
    }
    run.finish();
  }

  close() {}
}

/** Spells the local time for a file's name, as in 2026-03-01-142530. */
function timestamp() {
  const local = new Date(Date.now() - 60_000 * new Date().getTimezoneOffset());
  return local.toISOString().slice(0, 19).replace("T", "-").replaceAll(":", "");
}
