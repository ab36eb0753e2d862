// Plays a result's input, or its cleaned audio, from any time.

import { $ } from "./dom.js";

const PROBE_TIMEOUT = 3000; // milliseconds

/** Gives a file's length, or null unless the browser can decode its sound and seek in it. */
export async function playableSeconds(file) {
  const probe = new Audio(URL.createObjectURL(file));
  await new Promise((resolve) => setTimeout((probe.oncanplay = probe.onerror = resolve), PROBE_TIMEOUT));
  // A video can load without its sound, and each browser has its own way to tell.
  const silent = probe.webkitAudioDecodedByteCount === 0 || probe.mozHasAudio === false;
  const { readyState, duration } = probe;
  unload(probe);
  return readyState >= probe.HAVE_FUTURE_DATA && Number.isFinite(duration) && !silent ? duration : null;
}

function unload(audio) {
  URL.revokeObjectURL(audio.src);
  audio.removeAttribute("src");
  audio.load();
}

export class Player {
  #result;
  #audio = $("player");

  /** `moved` is called when the position changes. */
  constructor(result, moved) {
    this.#result = result;
    unload(this.#audio);
    this.#audio.onplay = this.#audio.ontimeupdate = moved;
    $("track").value = "input";
    $("track").hidden = !result.model.audio || result.model.gated_audio; // Gated audio has its own clock.
    $("track").onchange = () => this.#switchTrack();
  }

  get playing() {
    return !this.#audio.paused;
  }

  /** The time that is being heard, or null before anything has been played. */
  get position() {
    return this.#audio.currentTime || null;
  }

  /** A file can be heard at once. What the page has to gather can be heard once the run has ended. */
  draw() {
    const { ended, source } = this.#result;
    $("track").disabled = !ended;
    if (!this.#audio.src && (ended || source.playable)) this.#load();
  }

  playFrom(seconds) {
    if (!this.#audio.src) return;
    this.#audio.currentTime = seconds;
    this.#audio.play().catch(() => {}); // A pause or another track may come before it begins.
  }

  pause() {
    this.#audio.pause();
  }

  #load() {
    const { source, rate } = this.#result, track = $("track").value;
    const blob = track === "input" && source.playable ? source.file : this.#result[track].wav(rate);
    this.#audio.src = URL.createObjectURL(blob);
  }

  #switchTrack() {
    const { currentTime, paused } = this.#audio;
    unload(this.#audio);
    this.#load();
    if (paused) this.#audio.currentTime = currentTime;
    else this.playFrom(currentTime);
  }
}
