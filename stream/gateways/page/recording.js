// Mono 16-bit audio of any length. It is kept in Blobs, which a browser can move to disk.

const BLOB_SIZE = 1 << 20; // bytes
const MAX_SIZE = 0xffffffff; // A WAV header states this for a length that it cannot hold.

export class Recording {
  size = 0; // bytes
  #blobs = [];
  #pending = [];
  #stored = 0; // bytes in the Blobs

  add(samples) {
    this.#pending.push(samples);
    this.size += samples.byteLength;
    if (this.size - this.#stored < BLOB_SIZE) return;
    this.#blobs.push(new Blob(this.#pending.splice(0)));
    this.#stored = this.size;
  }

  wav(rate) {
    const u16 = (value) => Uint16Array.of(value), u32 = (value) => Uint32Array.of(Math.min(value, MAX_SIZE));
    const [pcm, channels, frameSize, bits] = [1, 1, 2, 16].map(u16);
    const header = [
      ...["RIFF", u32(36 + this.size), "WAVE"],
      ...["fmt ", u32(16), pcm, channels, u32(rate), u32(2 * rate), frameSize, bits],
      ...["data", u32(this.size)],
    ];
    return new Blob([...header, ...this.#blobs, ...this.#pending], { type: "audio/wav" });
  }
}
