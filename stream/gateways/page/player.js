// Plays a result's input, or its cleaned audio, from any time.

import { $ } from "./dom.js";

const PROBE_TIMEOUT = 3000; // milliseconds
const UNINDEXED = /\.(mp[23a]|aac|adts)$/i; // A browser guesses at times in these, and can miss by seconds.

/** Gives a file's length, or null unless the browser can decode its sound and seek in it. */
export async function playableSeconds(file) {
  if (UNINDEXED.test(file.name)) return null;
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
  #version = null; // of what it has loaded

  /** `moved` is called when the position changes. */
  constructor(result, moved) {
    this.#result = result;
    unload(this.#audio);
    this.#audio.onplay = this.#audio.ontimeupdate = moved;
    $("track").value = "input";
    $("track").hidden = !result.model.audio || result.model.gated_audio; // Gated audio has its own clock.
    $("track").onchange = () => this.#load();
  }

  get playing() {
    return !this.#audio.paused;
  }

  /** The time that is being heard, or null before anything has been played. */
  get position() {
    return this.#audio.currentTime || null;
  }

  draw() {
    if (this.#result.ended || !this.#recording) this.#load();
  }

  playFrom(seconds) {
    if (!this.#load()) return;
    this.#audio.currentTime = seconds;
    this.#audio.play().catch(() => {}); // A pause or another track may come before it begins.
  }

  pause() {
    this.#audio.pause();
  }

  /** The samples of the chosen track, or null if that is a file which the browser plays by itself. */
  get #recording() {
    const track = $("track").value;
    return track === "input" && this.#result.source.playable ? null : this.#result[track];
  }

  /** Gives the player all that has come of the chosen track, and returns whether it may be played. */
  #load() {
    const { source, rate, ended } = this.#result, recording = this.#recording;
    if (source.live && !ended) return false; // The microphone would hear it.
    const version = `${$("track").value} ${recording?.size}`;
    if (version === this.#version) return true;
    const { currentTime, paused } = this.#audio;
    unload(this.#audio);
    this.#version = version;
    this.#audio.src = URL.createObjectURL(recording?.wav(rate) ?? source.file);
    if (paused) this.#audio.currentTime = currentTime;
    else this.playFrom(currentTime);
    return true;
  }
}
